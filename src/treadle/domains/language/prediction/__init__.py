"""Puts a language model to use: in Python, on a whole file, and in a terminal."""
