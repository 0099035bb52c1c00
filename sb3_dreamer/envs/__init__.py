"""Building environments. Nothing here knows of the agent."""
