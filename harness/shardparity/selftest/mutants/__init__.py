"""Faults drawn at random. Nothing here knows which calls the checks make, or the figure would measure itself."""
