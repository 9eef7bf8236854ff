import pytest


@pytest.mark.parity("generate")
def test_generate(case, parity):
    """The split model generates the unsplit model's tokens, from the same logits."""
    parity(case)
