"""Samples in an inference server that Treadle starts, feeds with weights and restarts."""
