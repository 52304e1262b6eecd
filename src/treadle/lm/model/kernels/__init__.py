"""Faster forwards for a model's standard layers. `compute_paths` decides which are used."""
