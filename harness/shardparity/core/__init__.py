"""Holds a path that stored pickles name."""
