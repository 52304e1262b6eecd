"""Turns scored episodes into new weights.

Read these four files in order:

1. `learner.py` is the algorithm: `LanguageLearner.update` is one step.
2. `advantages.py` turns rewards into an advantage for each token.
3. `loss.py` turns advantages and log-probabilities into one number.
4. `backend.py` runs the model forward and backward, and steps the optimiser.

`build.py` puts them together. The formulas that settings choose are in `treadle.algorithms`.
"""
