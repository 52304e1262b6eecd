"""Actors and critics, from observations to actions and values."""
