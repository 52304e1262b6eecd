"""The commands around remote workers: joining a run, its side of them, and planning for them."""
