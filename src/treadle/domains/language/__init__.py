"""The public functions for language models."""
