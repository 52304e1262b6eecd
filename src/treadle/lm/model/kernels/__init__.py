"""Faster forwards for a model's standard modules. Each is probed first, and the stock forward is its fallback."""
