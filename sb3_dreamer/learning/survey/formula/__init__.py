"""Looking for the few terms that an env's reward is made of. models/plain/formula.py says why."""
