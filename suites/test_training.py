import pytest


@pytest.mark.parity("training")
def test_training(case, parity):
    """Several optimizer steps take the split model where they take the unsplit one."""
    parity(case)
