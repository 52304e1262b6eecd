"""Shows run folders in a browser. It reads them, and nothing else."""
