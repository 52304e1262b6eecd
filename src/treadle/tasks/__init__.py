"""What users write against: data, rewards and episodes, and the processes that run their code."""
