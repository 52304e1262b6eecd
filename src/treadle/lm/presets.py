"""An algorithm's name only sets other settings. The defaults are GRPO's, so each lists where it differs from that."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"advantage": "group_mean", "aggregation": "constant"},
    "rloo": {"advantage": "leave_one_out", "aggregation": "episode_sum", "kl_estimator": "k1"},
    "reinforce_pp": {"advantage": "whiten", "kl_estimator": "k1"},
    "dapo": {"loss": "clip_higher", "keep": ["dynamic", "overlong"]},
    "gspo": {"loss": "sequence_clip", "aggregation": "episode_mean"},
    "cispo": {"loss": "cispo"},
    "lite_ppo": {"advantage": "batch_std"},
    "scale_rl": {
        "advantage": "batch_advantage_std",
        "loss": "cispo",
        "aggregation": "prompt_mean",
        "select": ["drop_solved"],
        "keep": ["drop_flat"],
    },
    "ppo": {"advantage": "gae", "kl_estimator": "k1"},
    "sao": {
        "advantage": "adaptive_gae",
        "loss": "window",
        "correction": "none",
        "group_size": 1,
        "critic_updates": 2,
        "critic_attention": False,
    },
    "distill": {"advantage": "none", "kl_coef": 1.0, "kl_estimator": "k2"},
    "sft": {},  # it differs in its data, whose episodes are all supervised
}

PARTS = ("advantage", "loss", "aggregation", "correction", "kl_estimator")
SEAMS = ("select", "sampling", "keep", "reuse", "supervise")
NOT_FOR_SFT = (
    "advantage",
    "loss",
    "correction",
    "kl_coef",
    "teacher",
    "entropy_coef",
    "high_entropy_share",
    *SEAMS,
)
