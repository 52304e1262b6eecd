"""Control with Gymnasium and PettingZoo: environments, networks, collecting and learning.

A training step goes from `worker.py` through `collector.py` to `learners/learner.py`.

A *team* is the agents that one policy plays. A *slot* is one agent in one environment, and so one
row of a batch of observations. A *cohort* is a set of environments that step together. A *fragment*
is one team's experience in one rollout, as arrays of [steps, slots, ...].
"""
