import pytest


@pytest.mark.parity("checkpoint")
def test_checkpoint(case, parity):
    """What is saved while split loads unsplit and under another plan, and resumes as if never interrupted."""
    parity(case)
