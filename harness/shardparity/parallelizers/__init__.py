"""The Parallelizer protocol, the pipelined classes in front of it, and the built-in splits behind it."""
