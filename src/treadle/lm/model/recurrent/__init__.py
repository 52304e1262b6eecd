"""Layers that carry a state from token to token, on a tree of tokens.

A hybrid model mixes such layers with attention. On a tree, each token takes the state of its
parent, so a state forks at a branch. `layout` cuts a pass into chunks, `scan` has the formulas,
`recurrence` joins the two for one pass, and `step` is a shorter way for decoding. `mixers` calls
either from transformers' modules.
"""
