"""Data parallelism: replicas that work on different rows, and average their gradients."""
