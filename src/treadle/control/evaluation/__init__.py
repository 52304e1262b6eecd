"""Plays policies and controllers on given seeds, and turns their episodes into figures and plots.

`playing` is the way in. The plant, here, is the environment with the wrappers that all who are
compared have in common. Scores, actions and observations are those of the plant.
"""
