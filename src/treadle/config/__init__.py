"""Recipes: every package's settings together, read from files and flags, and checked."""
