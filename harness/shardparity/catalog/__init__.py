"""Which models exist, and how each is built: tiny and seeded, or from a real checkpoint."""
