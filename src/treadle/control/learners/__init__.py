"""The control algorithms, and the learner that gives one to each policy."""
