"""Kernels in C++ for the CPU, and the means to compile and call them.

`compiler` builds a source file for this processor. `program` calls its kernels, one at a time or as
a recorded list. `products` are the matrix products, which language models and control both use.
`recording` turns a function of small tensors into a program, by the rules in `operators`. The
kernels of language models are beside their own code.
"""
