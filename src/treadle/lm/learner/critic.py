"""A second copy of the model, which predicts at each sampled token the reward still to come."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from treadle.algorithms.schedules import StepSizeController
from treadle.lm.learner.backend import ForwardOutput, LossOutput, TrainingBackend
from treadle.lm.learner.logprob_model import LogprobModel
from treadle.lm.learner.packing import ByToken, Pack
from treadle.lm.methods import enabled_extensions
from treadle.lm.model import loading
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.parity import Parity
from treadle.lm.settings import LearnerSettings
from treadle.runtime.groups import Metrics
from treadle.runtime.system.machine import to_device

FOLDER = "critic"  # within a checkpoint

# Given the policy, returns more of its parameters whose copies the critic must not train.
CriticFreezer = Callable[[nn.Module], set[nn.Parameter]]


class Critic:
    """Predicts returns for the advantage function, and learns from them once a step."""

    def __init__(
        self, backend: TrainingBackend, step_size: StepSizeController, updates_per_step: int
    ) -> None:
        """The `backend` runs a `ValueModel`."""
        self._backend = backend
        self._step_size = step_size
        self._updates_per_step = updates_per_step
        # This step's targets and predictions so far.
        self._returns: ByToken = {}
        self._values: ByToken = {}

    def values(self, returns: ByToken) -> ByToken:
        """Return the predictions for the calls whose true `returns` these are.

        The same pass takes the gradient for `update`, as the targets do not depend on the values.
        """
        values = self._forward_backward(returns)
        self._returns |= returns
        self._values |= values
        return values

    def update(self, step: int) -> Metrics:
        """Fit the step's returns, and report how good the predictions were before that."""
        calls = list(self._returns)
        if not any(any(call.chosen) for call in calls):
            return {}
        targets = np.concatenate([self._returns[call][call.chosen] for call in calls])
        values = np.concatenate([self._values[call][call.chosen] for call in calls])

        lr = self._step_size.lr(step)
        self._backend.optim_step(lr, scale=1 / len(targets))
        for _ in range(self._updates_per_step - 1):
            self._forward_backward(self._returns)
            self._backend.optim_step(lr, scale=1 / len(targets))
        self._returns = {}
        self._values = {}

        errors = targets - values
        explained_variance = None
        if targets.var() > 1e-12:
            explained_variance = float(1 - errors.var() / targets.var())
        value_loss = float(0.5 * np.square(errors).mean())
        return {"value_loss": value_loss, "explained_variance": explained_variance}

    def take_packed_tokens(self) -> int:
        """Return the number of tokens that it has run since this was last called."""
        return self._backend.take_packed_tokens()

    def save(self, checkpoint: Path) -> None:
        """Write its weights and its optimiser's state to a folder within the checkpoint."""
        (checkpoint / FOLDER).mkdir(exist_ok=True)
        self._backend.save(checkpoint / FOLDER, extra_state=self._step_size.state_dict())

    def restore(self, checkpoint: Path) -> None:
        """Load what `save` wrote. If the run had no critic so far, this one starts afresh."""
        if (checkpoint / FOLDER).exists():
            extra_state = self._backend.restore(checkpoint / FOLDER)
            self._step_size.load_state_dict(extra_state)

    def _forward_backward(self, returns: ByToken) -> ByToken:
        results = self._backend.forward_backward(returns, partial(_value_loss, returns))
        return {call: values[:, 0] for call, values in results.items()}


def _value_loss(returns: ByToken, output: ForwardOutput) -> LossOutput:
    """Return half the squared error, summed over chosen tokens, and the values as statistics."""
    rows = []
    for call in output.calls:
        if call in returns:
            rows.append(np.stack([returns[call], call.chosen], 1))
        else:
            # It is a filler.
            rows.append(np.zeros((len(call.tokens), 2)))
    targets, mask = to_device(np.concatenate(rows, dtype=np.float32), output.scores.device).T
    values = output.scores[:, 0]
    loss = (0.5 * (values - targets).square() * mask).sum()
    return LossOutput(loss, token_stats=output.scores.detach)


class ValueModel(LogprobModel):
    """A language model with a value head, which starts at zero, in place of its output head."""

    def __init__(self, model: loading.Model, parity: Parity, hardware: Hardware) -> None:
        super().__init__(model, parity, hardware)
        output_weight = self.model.get_output_embeddings().weight  # [vocabulary, width]
        self.value_head = nn.Linear(output_weight.shape[1], 1, device=output_weight.device)
        for parameter in self.value_head.parameters():
            nn.init.zeros_(parameter)

    def forward(
        self, pack: Pack, entropies: bool = False, others: np.ndarray | int | None = None
    ) -> torch.Tensor:
        """Return the value before each sampled token, as float32 [tokens, 1]."""
        rows = to_device(np.array(pack.rows), self.device)
        states = self.hidden_states(pack).index_select(0, rows)
        return self.value_head(states.to(self.value_head.weight.dtype)).float()

    def added_parameters(self) -> dict[str, nn.Parameter]:
        """Return the value head's parameters, by their names in a checkpoint."""
        return dict(self.value_head.named_parameters("value_head"))


def copy_for_critic(
    policy: loading.Model, settings: LearnerSettings, dtype: torch.dtype
) -> loading.Model:
    """Return a copy that trains what the policy trains, except for the output head.

    What the policy does not train, such as an adapter's base, is shared with it.
    """
    model = loading.unwrapped(policy)
    frozen = set(model.get_output_embeddings().parameters())
    # A head that is tied to the input embeddings is still trained through those.
    frozen -= set(model.get_input_embeddings().parameters())
    freezers: list[CriticFreezer] = enabled_extensions("critic_freezer", settings)
    for freezer in freezers:
        frozen |= freezer(model)

    def copy_parameter(parameter: nn.Parameter) -> torch.Tensor:
        if not parameter.requires_grad:
            return parameter
        if parameter in frozen:
            return parameter.to(dtype, copy=True)
        return parameter.clone()

    copy = loading.clone(policy, copy_parameter)
    for name, parameter in loading.trainable(policy).items():
        copy.get_parameter(name).requires_grad_(parameter not in frozen)
    return copy
