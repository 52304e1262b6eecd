"""The loop and what it keeps on disk. Nothing here knows what a language model is."""
