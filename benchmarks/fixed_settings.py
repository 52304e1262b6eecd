"""The settings that benchmarks fix, so that their figures do not follow the defaults.

`auto` varies a step's rollouts and its rate, and a run that sets rows aside also scores them.
"""

GRPO = {"algorithm": "grpo", "holdout": 0}

# These are the examples' tuned settings, to be given beside their recipes.
ORDERS = GRPO | {"steps": 45, "prompts_per_step": 8, "group_size": 8, "max_tokens": 12, "lr": 5e-5}
RELAY = GRPO | {"steps": 50, "lr": 5e-5}
SHAPES = GRPO | {"steps": 30, "lr": 2e-5}


def as_flags(settings):
    """Return settings as the arguments of `treadle train`."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
