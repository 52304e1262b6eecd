"""Writes a language model as GGUF, which llama.cpp and Ollama load.

The `gguf` package is optional, so a caller requires it before importing these modules.
"""
