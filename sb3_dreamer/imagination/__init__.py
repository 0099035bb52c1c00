"""The world model from outside training: NumPy arrays in the env's own units go in and come out."""

from sb3_dreamer.imagination.rollouts import Dream, Imagination

__all__ = ["Dream", "Imagination"]
