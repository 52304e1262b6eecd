"""Runs rewards and tasks where they can block, use signals and be killed."""
