"""From YAML and flags, as people type them, to one checked experiment."""
