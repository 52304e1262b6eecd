"""The sampling engine: token ids in; ids, log-probabilities and versions out."""
