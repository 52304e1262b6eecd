"""Where a run's workers and learners are: in this process, on Ray, or behind HTTP."""
