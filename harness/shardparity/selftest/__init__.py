"""Proves that the harness can fail: planted faults go through it as any parallelizer would."""
