"""Loading, checking, running and saving a transformers model."""
