"""What each `--algorithm` means. An algorithm's name only sets other settings.

The settings' own defaults are GRPO's, so each preset lists where it differs from GRPO.
"""

from collections.abc import Mapping
from typing import Any

from treadle.runtime.extensions import extensions, with_extensions

AUTO = "auto"

_BUILT_IN: dict[str, dict[str, Any]] = {
    AUTO: {
        "lr": "auto",
        "dither": True,
        "advantage": "group_mean",
        "aggregation": "prompt_sum",
        "sampling": ["widen"],
        "supervise": ["answers", "trim"],
    },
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
    "distill": {"advantage": "none", "kl_coef": 1.0, "kl_estimator": "k2"},
    # It differs only in its data, whose episodes are all supervised.
    "sft": {},
}
PRESETS: Mapping[str, dict[str, Any]] = with_extensions("preset", _BUILT_IN)

# The settings that each name one function of the learner.
PARTS = ("advantage", "loss", "aggregation", "correction", "kl_estimator")
# The settings that each list strategies, which decide how rollouts are spent.
SEAMS = ("select", "sampling", "keep", "reuse", "supervise")
# The settings that mean nothing to a run that only imitates.
NOT_FOR_SFT = (
    "advantage",
    "loss",
    "correction",
    "kl_coef",
    "teacher",
    "entropy_coef",
    *extensions("not_for_sft"),
    *SEAMS,
)


def algorithm_of(values: Mapping[str, Any]) -> Any:
    """Return the algorithm that some settings name, or else the one that they imply.

    Whoever chooses a loss, an advantage or a strategy is putting a method together. That starts
    from plain GRPO, where nothing else would act beside the chosen part.
    """
    if "algorithm" in values:
        return values["algorithm"]
    if any(key in values for key in (*PARTS, *SEAMS, "teacher")):
        return "grpo"
    return AUTO
