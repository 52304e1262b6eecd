"""Off-policy evaluation: what a policy would earn, estimated from a log of another controller.

1. `stretches` sets parts of the log aside. Nothing is fitted to them, and all scores start in them.
2. `rows` lays the log out as standardised tensors, each row with the steps that came before it.
3. `model` fits the plant's dynamics, rewards and terminations, as ensembles from `regression`.
   `model_check` measures their errors.
4. `clone` fits the logging controller, and measures how much its actions varied.
5. `rollouts` plays each policy in the model, in the trials that `trials` plans. `familiarity` tells
   how much of that play is unlike the log.
6. `fitted_q` gives a second estimate, which needs no model.
7. `judging` turns the figures into an answer: better, worse or cannot tell.

`estimation.LogEstimator` runs these in turn. Only `stretches` and `judging` do without torch.
"""
