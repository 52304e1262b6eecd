"""An arm is a method with its settings, under a name such as `auto+lora` or `grpo@5e-05`."""

from dataclasses import dataclass

import treadle
from treadle.config.layers import overlay
from treadle.lm.presets import AUTO, PRESETS

# A preset that is named without a rate is run at each of these.
RATES = (2e-5, 5e-5, 1e-4)
STAND_IN_RATES = (3e-4, 1e-3, 3e-3)
# An adapter needs higher rates than all weights do.
LORA_RATE_FACTOR = 10
PRESET_STEPS = 45
# The runner replaces this with a free address, and starts one remote worker that joins there.
ANY_ADDRESS = "127.0.0.1:0"
# What `+NAME` adds to an arm.
CONDITIONS = {
    "stale": {"staleness": 2},
    "bfloat16": {"dtype": "bfloat16"},
    "lora": {"lora_rank": 16},
    "remote": {"listen": ANY_ADDRESS},
}


@dataclass(frozen=True)
class Arm:
    """A named set of settings."""

    name: str
    settings: dict

    def suits(self, task):
        """Say whether the arm can learn from what a task gives it."""
        return task.has_answers or self.settings["algorithm"] != "sft"

    def settings_for(self, task):
        """Return the arm's settings on a task. Only `auto` has to find its own token limit."""
        if self.settings["algorithm"] == AUTO:
            return self.settings
        return {"max_tokens": task.token_limit} | self.settings

    def changed(self, name, settings):
        """Return the arm with further settings, as `ARM+NAME`."""
        return Arm(f"{self.name}+{name}", overlay(self.settings, settings))


def arms_named(text, is_stand_in):
    """Return the arms that `ALGORITHM[@RATE][+CONDITION...]` stands for."""
    method, *conditions = text.split("+")
    algorithm, _, given_rate = method.partition("@")
    if algorithm not in PRESETS:
        raise treadle.UserError(f"The arm {text} must begin with one of {', '.join(PRESETS)}.")
    if not set(conditions) <= CONDITIONS.keys():
        raise treadle.UserError(f"In {text}, + must be followed by one of {', '.join(CONDITIONS)}.")

    if given_rate:
        arms = [_at_rate(algorithm, _as_rate(given_rate))]
    elif algorithm == AUTO:
        arms = [Arm(AUTO, {"algorithm": AUTO})]
    else:
        rates = _usual_rates(is_stand_in, is_lora="lora" in conditions)
        arms = [_at_rate(algorithm, rate) for rate in rates]
    for condition in conditions:
        arms = [arm.changed(condition, CONDITIONS[condition]) for arm in arms]
    return arms


def _as_rate(text):
    try:
        return float(text)
    except ValueError:
        raise treadle.UserError(f"'{text}' is no rate. Write it as in grpo@5e-5.") from None


def _usual_rates(is_stand_in, is_lora):
    rates = RATES
    if is_stand_in:
        rates = STAND_IN_RATES
    if is_lora:
        return [round(rate * LORA_RATE_FACTOR, 10) for rate in rates]
    return rates


def _at_rate(algorithm, rate):
    """Return an arm with a fixed rate. A preset also has fixed steps, and trains on all rows."""
    settings = {"algorithm": algorithm, "lr": rate}
    if algorithm != AUTO:
        settings |= {"steps": PRESET_STEPS, "holdout": 0}
    return Arm(f"{algorithm}@{rate:g}", settings)
