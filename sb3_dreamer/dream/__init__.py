"""The world model from outside training: arrays in the env's own units go in and come out."""
