"""Writes conversations in a model's chat template.

A template is a Jinja program, and no file says what it puts around turns and thoughts. `turns` and
`thoughts` find that out by letting it write sample conversations. `writing` then writes prompts,
and `supervised` writes replies.
"""
