"""The formulas: advantages, returns, losses, corrections, merges, schedules and statistics.

They take tensors or numbers, and know nothing of models, episodes or environments.
"""
