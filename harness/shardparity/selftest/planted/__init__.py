"""Right splits, and the same with one fault each. Only ranks import these, by name, as they would a user's."""
