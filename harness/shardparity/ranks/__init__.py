"""Real processes: a warm pool of ranks, and the jobs that run in them.

Only `jobs`, `devices` and `staging` import torch, and only worker processes import those.
"""
