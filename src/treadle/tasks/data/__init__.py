"""Rows from files, the Hub or Python objects."""
