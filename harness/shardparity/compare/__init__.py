"""Judges what a twin computed against the reference and the reference's own noise."""
