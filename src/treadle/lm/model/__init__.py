"""Loads, checks, runs and saves a transformers model."""
