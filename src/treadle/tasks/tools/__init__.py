"""What a model can call in `episode.run`."""
