"""Frozen weights in 4 or 8 bits, under an adapter that is trained in full precision (QLoRA).

`kernels.quantised` has one tensor's codes, with arithmetic by bitsandbytes. `layers` puts such
tensors into a model, and `loading` does so while the model is read.
"""
