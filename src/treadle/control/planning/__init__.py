"""Model-predictive control with a learned model, which is the algorithm `mpc`.

`world_model` predicts, `search` finds a plan with it, `actor` follows that plan, and `learner`
trains all the networks.
"""
