"""Makes a config tiny, and keeps what makes its model different. The rules are in fixtures/shrink.toml."""
