import pytest


@pytest.mark.parity("roundtrip")
def test_roundtrip(case, parity):
    """After deparallelize, the model is the one that went in, bit for bit."""
    parity(case)
