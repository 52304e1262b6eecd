"""Kernels in C++ for the CPU, and the means to compile and call them.

`compiler` builds a source file for this processor. `program` calls its kernels, one at a time or as
a recorded list. `products` are the matrix products, which language models and control both use.
Each domain keeps its other kernels beside its own code.
"""
