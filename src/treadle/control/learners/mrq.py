"""MR.Q (Fujimoto et al., 2025): TD3 on features that are trained to predict what follows."""

import math
from typing import Any, NamedTuple

import torch
from torch.nn.functional import one_hot, smooth_l1_loss

from treadle.control.fragments import Fragment
from treadle.control.learners.algorithm import UpdateContext
from treadle.control.learners.off_policy import OffPolicy
from treadle.control.learners.replay import Transitions
from treadle.control.networks.actor import Actor
from treadle.control.networks.encoders import Embedding
from treadle.control.networks.heads import FORBIDDEN, Relaxed
from treadle.control.networks.inputs import Tensors
from treadle.control.networks.world_model import ModelledValues
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import MASK, Team, select
from treadle.runtime.ranks import Ranks

PERIOD = (
    250  # updates with the same targets and features. Between two periods the features get as many
)
MODEL_HORIZON, MODEL_LR_SHARE = 5, 1 / 3
REWARD_WEIGHT = TERMINATION_WEIGHT = 0.1
TARGET_NOISE, TARGET_NOISE_LIMIT = 0.2, 0.3
PRIORITY_EXPONENT = 0.4
OUTPUT_PENALTY = 1e-5
LARGEST_SHIFT = 4  # pixels


class _Chains(NamedTuple):
    """Consecutive transitions. Each tensor is [depth, batch, ...]."""

    rows: torch.Tensor  # the last is repeated where an episode or its rollout ends
    is_real: torch.Tensor
    rewards: torch.Tensor
    discounts: torch.Tensor


class MRQ(OffPolicy):
    def __init__(self, team: Team, network: NetworkSettings, settings: Any, ranks: Ranks) -> None:
        super().__init__(team, network, settings, ranks)
        actor, self._chooses = self.actor, team.actions.kind == "choice"
        self._noise_scale = 0.5 if self._chooses else 1  # shares span half as much as actions do
        self.critic = ModelledValues(actor.head.size, network.hidden or ()).to(self.device)
        self.target, self.target_actor = self._target_of(self.critic), self._target_of(actor)
        self.model_optimiser = self._optimiser(
            [*actor.encoder.parameters(), *self.critic.model.parameters()]
        )
        self.critic_optimiser = self._optimiser(self.critic.values.parameters())
        self.actor_optimiser = self._optimiser(actor.body.parameters())

    def improve(self, rows: torch.Tensor, number: int, turn: UpdateContext) -> dict[str, Any]:
        metrics = {} if number % PERIOD else self._begin_period(turn)
        batch, critic = self._batch(rows), self.critic
        with torch.no_grad():
            targets = self._targets(rows, turn) / critic.scale
            states = self._states(self.actor, batch.observations, turn)
            features = critic.model(states, self._as_inputs(batch.actions))
        values = critic(features)
        value_loss = self._mean(smooth_l1_loss(values, targets.expand(2, -1), reduction="none")) / 2
        norm = self.critic_optimiser.minimise(value_loss, turn.lr)
        self._prioritise(rows, (values.detach() - targets).abs().amax(0))

        outputs = self.actor.body.forward(states)
        actions = self._relaxed(
            self.actor.head.forward(outputs, batch.observations.get(MASK)), turn
        )
        losses = OUTPUT_PENALTY * outputs.square().mean(1) - critic(
            critic.model(states, actions)
        ).mean(0)
        norm = math.hypot(norm, self.actor_optimiser.minimise(self._mean(losses), turn.lr))
        return {
            "grad_norm": norm,
            **metrics,
            **self._value_figures(targets * critic.scale, value_loss),
        }

    def _targets(self, rows: torch.Tensor, turn: UpdateContext) -> torch.Tensor:
        chains = self._chains(rows, self.settings.n_step)
        reached = self._gather(self.replay.table.next_observations, chains.rows[-1])
        states = self._states(self.target_actor, reached, turn)
        parameters = self.target_actor.decide(states, reached)
        actions = self._relaxed(parameters, turn)
        noise = (TARGET_NOISE * self._noise(actions, turn)).clamp(
            -TARGET_NOISE_LIMIT, TARGET_NOISE_LIMIT
        )
        actions = actions + self._noise_scale * noise
        if self._chooses:
            actions = self._as_inputs(
                actions.masked_fill(parameters[:, 0] <= FORBIDDEN, -1).argmax(1, keepdim=True)
            )
        values = (
            self.target(self.target.model(states, actions.clamp(-1, 1))).amin(0) * self.target.scale
        )
        for is_real, rewards, discounts in reversed(list(zip(*chains[1:], strict=True))):
            values = torch.where(is_real, rewards + discounts * values, values)
        return values

    def _begin_period(self, turn: UpdateContext) -> dict[str, Any]:
        self._copy_to_targets()
        replay = self.replay
        rewards = torch.cat(
            [replay.table.rewards[ring.filled] for ring in (replay.logged, replay.latest)]
        )
        self.critic.scale.fill_(rewards.abs().mean().item() or 1)
        return {
            "model_loss": sum(
                self._improve_model(self._share(r), turn) for r in self._draw(PERIOD, turn)
            )
            / PERIOD
        }

    def _improve_model(self, rows: torch.Tensor, turn: UpdateContext) -> float:
        table, chains, model = (
            self.replay.table,
            self._chains(rows, MODEL_HORIZON),
            self.critic.model,
        )
        with torch.no_grad():
            reached = self._gather(table.next_observations, chains.rows.flatten())
            wanted = self._states(self.target_actor, reached, turn, MODEL_HORIZON).unflatten(
                0, chains.rows.shape
            )
        state, predictions = (
            self._states(self.actor, self._gather(table.observations, rows), turn),
            [],
        )
        for actions in table.actions[chains.rows].to(self.device):
            predictions.append(prediction := model.predict(state, self._as_inputs(actions)))
            state = prediction[0]
        states, reward_logits, terminations = map(torch.stack, zip(*predictions, strict=True))
        reward_losses = model.reward_losses(reward_logits, chains.rewards / self.value_unit)
        losses = (states - wanted).square().mean(2) + REWARD_WEIGHT * reward_losses
        losses = (
            losses
            + TERMINATION_WEIGHT * (terminations[..., 0] - (chains.discounts == 0).float()).square()
        )
        loss = self._mean(losses * chains.is_real)
        self.model_optimiser.minimise(loss, MODEL_LR_SHARE * turn.lr)
        return loss.item() * self.ranks.size

    def _transitions(self, fragment: Fragment) -> Transitions:
        """Single steps, since the model predicts each."""
        return Transitions.of(fragment, self.settings.gamma, 1)

    def _chains(self, rows: torch.Tensor, depth: int) -> _Chains:
        each = [rows]
        for _ in range(depth - 1):
            each.append(each[-1] + self.replay.onward[each[-1]])
        chained, table = torch.stack(each), self.replay.table
        is_real = torch.cat(
            [torch.ones_like(rows, dtype=torch.bool)[None], chained[1:] != chained[:-1]]
        )
        columns = is_real, table.rewards[chained], table.discounts[chained]
        return _Chains(chained, *(column.to(self.device) for column in columns))

    def _gather(self, observations: Tensors, rows: torch.Tensor) -> Tensors:
        return {key: values.to(self.device) for key, values in select(observations, rows).items()}

    def _states(
        self, actor: Actor, observations: Tensors, turn: UpdateContext, depth: int = 1
    ) -> torch.Tensor:
        assert isinstance(actor.encoder, Embedding)
        if not actor.encoder.large_images:
            return actor.encoder.forward(observations)
        shifts = (
            self._below(2 * LARGEST_SHIFT + 1, (self.settings.minibatch_size, depth, 2), turn)
            - LARGEST_SHIFT
        )
        return actor.encoder.forward(
            observations, self._share(shifts).transpose(0, 1).flatten(0, 1).to(self.device)
        )

    def _as_inputs(self, actions: torch.Tensor) -> torch.Tensor:
        return one_hot(actions[:, 0], self.actor.head.size).float() if self._chooses else actions

    def _relaxed(self, parameters: torch.Tensor, turn: UpdateContext) -> torch.Tensor:
        """The actor's action, as an input that has a gradient."""
        if not self._chooses:
            return parameters.tanh()
        logits = parameters[:, 0]
        gumbel = -(-torch.special.log_ndtr(self._noise(logits, turn))).clamp(min=1e-20).log()
        return Relaxed.shares(logits, gumbel)

    def _draw_latest(self, shape: tuple[int, int], turn: UpdateContext) -> torch.Tensor:
        """By priority (Fujimoto et al., 2020), as it stood when the training step began."""
        sums = self.replay.priorities[self.replay.latest.filled].cumsum(0, dtype=torch.float64)
        marks = torch.rand(
            shape, generator=turn.generator, device=self.device, dtype=torch.float64
        ).cpu()
        return torch.searchsorted(sums, marks * sums[-1])

    def _prioritise(self, rows: torch.Tensor, errors: torch.Tensor) -> None:
        whole = errors.new_zeros(self.settings.minibatch_size, 2, dtype=torch.float64)
        self._share(whole).copy_(torch.stack([rows.to(whole), errors.to(whole)], 1))
        rows, errors = self.ranks.add_up(whole).cpu().T
        priorities = errors.nan_to_num(1, 1).clamp(min=1).pow(PRIORITY_EXPONENT).float()
        self.replay.priorities[rows.long()] = priorities
        self.replay.top_priority.clamp_(min=priorities.max())

    def explore(self, env_steps: int) -> None:
        super().explore(env_steps)
        self.actor.head.get_buffer("deviation").fill_(self._noise_scale * self.settings.exploration)
