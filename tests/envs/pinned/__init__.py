"""Suites that need an environment of their own. `make test-pinned` names these files; pytest alone skips them."""
