"""A training program for a model under any split."""
