import pytest


@pytest.mark.parity("dropout")
def test_dropout(case, parity):
    """The split model has the unsplit model's dropout."""
    parity(case)
