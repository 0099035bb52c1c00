"""The recipes' state-space model, whose latent an observation fixes exactly."""
