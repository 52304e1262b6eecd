"""Language models: rendering, sampling, recording and learning."""
