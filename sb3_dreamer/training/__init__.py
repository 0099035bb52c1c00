"""Collecting experience and running updates."""
