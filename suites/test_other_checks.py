import pytest


@pytest.mark.parity
def test_other_checks(case, parity):
    """Every check that has no file of its own here."""
    parity(case)
