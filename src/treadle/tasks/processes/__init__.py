"""Runs rewards and tasks where they can block, use signals and be killed.

Read `protocol.py` first. `supervisor.py` is the trainer's side, and `host.py` the other one.
"""
