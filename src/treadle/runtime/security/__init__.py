"""Secrets: how they are recognised, kept out of what a run stores, and required of clients."""
