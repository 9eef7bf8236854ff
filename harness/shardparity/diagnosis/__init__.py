"""Says where a mismatch begins: from the values that differ, and from a second run that records every module."""
