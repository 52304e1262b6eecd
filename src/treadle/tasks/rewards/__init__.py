"""Reward functions: how they are called, what they return, and the built-in ones.

`calling` fills a reward's parameters, and `scores` makes one score of what the rewards return.
Those two are all that a training step needs. The rest are the built-in rewards: `builtin` has those
that compare a reply with an answer, and each of the larger ones has a module of its own.
"""
