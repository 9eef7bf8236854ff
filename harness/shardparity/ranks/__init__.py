"""Real processes: a warm pool of ranks, and the jobs that run in them.

Only `jobs` and `devices` import torch, and only worker processes import those.
"""
