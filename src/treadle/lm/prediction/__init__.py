"""Answers prompts with a trained model, in a demanded form and with a confidence."""
