"""How the algorithm runs, and nothing of what it computes."""
