"""Attention over a tree of tokens, for sampling and for training, inside transformers' own model code.

The model sees one flat row of tokens, each with its depth in the tree as its position. A `Plan` tells the attention
function which keys each token may see: those on its path from the root. The other modules compute the same from it.
"""
