"""What the judge and a parallelizer both need: digests, mesh arithmetic and gathering."""
