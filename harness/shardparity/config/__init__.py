"""What users write: plans, settings, recipes and flags. No torch."""
