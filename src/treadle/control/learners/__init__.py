"""The control algorithms, and the learner that gives one to each policy.

Read `on_policy.py` with `ppo.py` first, and then `off_policy.py` with `sac.py`.
"""
