"""Pure functions: advantages, returns, losses, corrections, merges, learning-rate schedules and statistics."""
