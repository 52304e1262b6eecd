"""Attention over a tree of tokens, for sampling and training, inside transformers' own model code.

The model sees one flat row of tokens, each with its depth in the tree as its position. An
`AttentionPlan` says which keys each token may see: those on its path from the root. `compiled`,
`tiles`, `flash` and `cpu_decode` are four ways to compute the same result from that. `cached` adds
the sampler's KV cache, and `paged` does so on a GPU, with `triton_kernels`.
"""
