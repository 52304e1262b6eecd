"""The run folder and its files: logs, episodes, checkpoints and the exported model."""
