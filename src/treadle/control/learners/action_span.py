"""Makes a log whose actions use little of their bounds as easy to learn as one that fills them."""

import torch

from treadle.control.learners.optimiser import FlatAdam
from treadle.control.networks.actor import Actor
from treadle.control.spaces import Space

NARROW = 0.25  # of the bounds' width
MIN_RADIUS = 1e-5  # below it an action varies only by rounding, so there is no span to fit
MARGIN = 0.01  # of the radius, that is kept from -1 and 1, whose inverse tanh is not finite


class ActionSpan:
    """The part of -1 to 1 that a log's actions, [rows, dimensions], use in each dimension.

    Unless that part is narrow, the span is all of -1 to 1. Choices are never narrow.
    """

    def __init__(self, space: Space, actions: torch.Tensor) -> None:
        low, high = actions.aminmax(dim=0)
        radius = (high - low) / 2
        is_narrow = (radius > MIN_RADIUS) & (radius < NARROW) & (space.kind != "choice")
        self.is_narrow = bool(is_narrow.any())
        self.centre = torch.where(is_narrow, (high + low) / 2, 0)
        self.radius = torch.where(is_narrow, radius, 1)

    @torch.no_grad()
    def narrow_outputs(self, actor: Actor) -> None:
        """Make a new actor's outputs fall within the span."""
        if not self.is_narrow:
            return
        centre, radius = self._before_tanh()
        weight, bias = actor.body.layers[-1]
        weight.mul_(radius[:, None])
        bias.mul_(radius).add_(centre)

    def narrow_steps(self, actor: Actor, optimiser: FlatAdam) -> None:
        """Scale the last layer's steps to the span, since Adam's have one size for all weights."""
        if not self.is_narrow:
            return
        _, radius = self._before_tanh()
        weight, bias = actor.body.layers[-1]
        optimiser.scale_steps(weight, radius[:, None])
        optimiser.scale_steps(bias, radius)

    def _before_tanh(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the span's centre and radius as outputs of the actor's last layer."""
        limit = 1 - MARGIN * self.radius
        low = (self.centre - self.radius).clamp(-limit, limit).atanh()
        high = (self.centre + self.radius).clamp(-limit, limit).atanh()
        return (high + low) / 2, ((high - low) / 2).clamp(max=1)
