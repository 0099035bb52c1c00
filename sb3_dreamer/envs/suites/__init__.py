"""One adapter for each simulator, and the catalog that picks one for an id."""
