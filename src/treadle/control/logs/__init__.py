"""Logged experience: Minari datasets and tables. Nothing here imports torch."""
