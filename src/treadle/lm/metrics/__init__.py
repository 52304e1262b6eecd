"""Metrics, episode records and warnings from a language model's groups."""
