"""Compiled kernels for language models on the CPU. Their C++ source is in `cpp/`.

`layers` and `head` replace single parts of transformers' forward in any model, with gradients, as
`attention.compiled` does. The package `dense` runs a whole stack of layers on the same kernels.
"""
