"""The objective, the update, the optimisers, and when updates run."""
