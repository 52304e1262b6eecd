"""What both domains do with metrics: held-out scores, rankings, warnings and timing."""
