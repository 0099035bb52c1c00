"""Observations that are maps: grids whose cells hold a few codes."""
