"""Gymnasium and PettingZoo: environments, networks, collecting and learning."""
