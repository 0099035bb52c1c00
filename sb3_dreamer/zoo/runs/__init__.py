"""Training an experiment, and what a run leaves on disk."""
