"""Pure functions: advantages, losses, learning-rate schedules and statistics."""
