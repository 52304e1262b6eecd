"""Model-predictive control with a learned model, which is the algorithm `mpc`.

`states` encodes observations, and `dead_time` decides whether the last actions belong in a state.
`world_model` predicts, `search` finds a plan with it, `actor` follows that plan, and `learner`
trains all the networks.
"""
