"""Model-predictive control with a learned model, as the algorithm `mpc` acts.

`states` encodes observations, and `dead_time` tells whether the last actions belong in a state.
`world_model` predicts, `search` finds a plan with it, and `actor` follows that plan. The module
`treadle.control.learners.mpc` trains their networks.
"""
