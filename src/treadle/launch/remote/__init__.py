"""Runs with remote workers or peers, those workers themselves, and planning for them."""
