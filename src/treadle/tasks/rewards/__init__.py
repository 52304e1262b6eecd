"""Reward functions: the built-in ones, their calling conventions and their results."""
