"""The sampler's compiled step for the common families of dense transformers."""
