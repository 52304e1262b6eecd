"""Rollouts without a learner: `treadle rollout`, into a file or over HTTP."""
