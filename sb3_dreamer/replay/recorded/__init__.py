"""Episodes that were recorded elsewhere, on their way into replay."""
