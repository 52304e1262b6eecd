"""The public functions for control policies."""
