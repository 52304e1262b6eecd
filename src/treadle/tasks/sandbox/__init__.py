"""Runs code that a model wrote, within limits and cut off from the rest of the machine."""
