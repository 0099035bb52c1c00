"""The model-free algorithms and options that RL Zoo lacks."""
