"""Two limits that a learner finds by running into them: its memory, and the range of float16."""

from dataclasses import dataclass

from treadle.errors import RunFailed

LEAST_PACK_TOKENS = 64

# The loss is a sum over tokens, so its gradients are large already, and need little scaling.
FIRST_SCALE = 64.0
LEAST_SCALE = 2.0**-12
MOST_SCALE = 2.0**16
SCALE_BACKOFF = 8
STEPS_BEFORE_GROWTH = 25


@dataclass
class PackLimits:
    """How many tokens one pass takes."""

    pack_tokens: int  # the budget of a pack, which one long episode may exceed
    activation_tokens: int  # a larger pack recomputes its activations in the backward pass
    may_shrink: bool

    def shrink(self, failed_tokens: int) -> None:
        """Make a pack of that size, which ran out of memory, need less. Or say what to change."""
        if self.may_shrink and LEAST_PACK_TOKENS < failed_tokens <= self.pack_tokens:
            self.pack_tokens = failed_tokens // 2
        elif self.may_shrink and failed_tokens <= self.activation_tokens:
            self.activation_tokens = failed_tokens - 1
        else:
            raise RunFailed(
                f"Out of memory while learning from {failed_tokens} tokens at once. Lower "
                "pack_tokens or max_tokens. To see what fits, run treadle check."
            )


@dataclass
class LossScale:
    """The factor on a float16 loss that keeps small gradients from vanishing.

    Unlike in most trainers, an overflow costs no batch: its backward passes are repeated.
    """

    value: float = FIRST_SCALE
    good_steps: int = 0

    def back_off(self) -> bool:
        """Lower the scale after an overflow. Return False if the scale cannot be its cause."""
        self.good_steps = 0
        self.value /= SCALE_BACKOFF
        if self.value >= LEAST_SCALE:
            return True
        self.value = FIRST_SCALE
        return False

    def note_good_step(self) -> None:
        """Raise the scale now and then, since gradients shrink as a model learns."""
        self.good_steps += 1
        if self.good_steps % STEPS_BEFORE_GROWTH == 0:
            self.value = min(MOST_SCALE, 2 * self.value)
