"""Seeds that depend on what is drawn and not on what was drawn before, so that order never matters."""

import hashlib


def derive_seed(seed: int, purpose: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:7], "big")
