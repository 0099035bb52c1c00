"""The sequence replay buffer, its storage and its file format."""
