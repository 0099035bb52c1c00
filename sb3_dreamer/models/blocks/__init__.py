"""Layers, cells and picture networks, from which the models are built."""
