"""For users' own tests: an assertion, a pytest parametrization and a unittest mixin."""
