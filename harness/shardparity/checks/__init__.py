"""One module for each check. Its `observe(subject)` runs on the reference and on the twin."""
