import pytest


@pytest.mark.parity("gradients")
def test_gradients(case, parity):
    """The loss and every weight's raw gradient, on every rank, are the unsplit model's."""
    parity(case)
