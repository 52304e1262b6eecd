"""Converts conversations to token ids, and sampled token ids back to replies.

Start with `rendering.Renderer`. The other modules hold what it needs for chat templates, tools,
images and supervised learning.
"""
