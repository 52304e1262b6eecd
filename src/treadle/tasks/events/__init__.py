"""An episode's events, and what builds on them: contracts and shared notes."""
