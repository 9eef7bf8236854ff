import pytest


@pytest.mark.parity("forward")
def test_forward(case, parity):
    """The split model's whole output, on every rank, is the unsplit model's."""
    parity(case)
