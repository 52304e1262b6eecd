"""Ways to spend rollouts: which rows, how to sample them, what to keep and what to reuse.

Strategies run in the driver. `base.py` has their hooks, `planner.py` is the source that asks them
for plans, and `worker.py` passes those plans on. `tables.py` lists them by name.
"""
