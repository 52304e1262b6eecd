"""Converts conversations to token ids, and sampled token ids back to replies.

Start with `rendering.Renderer`. The other modules hold what it needs for images, constrained
replies and supervised learning. Chat templates and tool formats are in `treadle.lm.templates`.
"""
