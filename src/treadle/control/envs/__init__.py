"""Environments of every kind behind one interface. Nothing here imports torch."""
