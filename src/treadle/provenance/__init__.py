"""What a run depends on, so that a resume can tell what has changed."""
