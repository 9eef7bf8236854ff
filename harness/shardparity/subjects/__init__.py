"""The reference and the twin, as a check sees them."""
