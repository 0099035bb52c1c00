"""Settings, their validation, and presets as data."""
