"""Whether a split took place at all. Without that, agreement proves nothing."""
