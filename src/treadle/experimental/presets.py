"""Presets of `--algorithm`. They stand apart from their methods, so that settings need no torch."""

from typing import Any

# For rows that can be played only once (arXiv 2607.07508). Its parts are in `sao.py`.
SAO: dict[str, Any] = {
    "advantage": "adaptive_gae",
    "loss": "window",
    "correction": "none",
    "group_size": 1,
    "critic_updates": 2,
    "critic_attention": False,
}
