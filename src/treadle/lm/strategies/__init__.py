"""Ways to spend rollouts: which rows, how to sample them, what to keep and what to reuse. They run in the driver."""
