"""An actor that plans its actions, and keeps to a plan while the state follows it."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from treadle.control.networks.actor import Actor
from treadle.control.networks.heads import Deterministic, EpsilonGreedy, Head
from treadle.control.networks.inputs import Tensors
from treadle.control.planning.search import Search
from treadle.control.planning.states import LatentEncoder
from treadle.control.planning.world_model import LatentCritic, Outcome, WorldModel
from treadle.control.settings import NetworkSettings
from treadle.control.spaces import Team
from treadle.native.recording import Recorded

# At most this share of a plan's steps is taken. Its later actions were chosen with less foresight.
KEPT_SHARE = 0.5
MAX_ACTION = 1 - 1e-6  # tanh never reaches 1


class _Plan(NamedTuple):
    """Views of one slot's memory, which is all zeros before an episode's first plan."""

    taken: np.ndarray  # [1]: how many of the actions have been taken
    actions: np.ndarray  # [horizon, action width]
    states: np.ndarray  # [horizon, state width]: those expected after each action


class PlanningActor(Actor):
    """Holds all that planning needs, so that all of it is published and saved as the policy.

    Its body only proposes actions, and its memory is the plan. Planned actions are from -1 to 1.
    For a Discrete space they are a score for each choice, and the highest is the one that is made.
    """

    encoder: LatentEncoder
    discount: torch.Tensor
    knows_rewards: torch.Tensor  # until it does, there is nothing to plan for

    def __init__(self, team: Team, settings: NetworkSettings) -> None:
        is_discrete = team.actions.kind == "choice"
        head: Head = EpsilonGreedy(team.actions) if is_discrete else Deterministic(team.actions)
        encoder = LatentEncoder(team, settings)
        super().__init__(encoder, head, settings)
        assert settings.hidden and settings.plan_horizon and settings.plan_samples
        self.is_discrete = is_discrete
        self.model = WorldModel(encoder.layout, head.size, settings.hidden)
        self.critic = LatentCritic(self.encoder.width, head.size, settings.hidden)
        self.search = Search(settings.plan_horizon, settings.plan_samples, head.size)
        self.register_buffer("discount", torch.ones(()))
        self.register_buffer("knows_rewards", torch.tensor(False))

        self.tolerance = settings.plan_tolerance or 0.0
        self.searches = 0  # so far, in this process
        self._horizon = settings.plan_horizon
        self.memory_size = 1 + self._horizon * (head.size + self.encoder.width)
        self._recorded_search = Recorded(self._best_plan)

    def __getstate__(self) -> dict[str, Any]:
        # A recording knows the weights by their addresses, so a copy has to make its own.
        return {**super().__getstate__(), "_recorded_search": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._recorded_search = Recorded(self._best_plan)

    # Following a plan.

    @torch.no_grad()
    def outputs(
        self, observations: Tensors, memory: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the outputs that make the head take the planned actions, and the next memory."""
        states = self.encoder.forward(observations)
        if not self.knows_rewards:
            return self.body.forward(states), memory

        memories = memory.numpy(force=True).copy()
        # Each slot is planned alone, so its actions do not depend on the others.
        planned = [
            self._next_action(state[None], self._plan_in(slot_memory))
            for state, slot_memory in zip(states, memories, strict=True)
        ]
        outputs = np.stack(planned)
        if not self.is_discrete:
            outputs = np.arctanh(outputs.clip(-MAX_ACTION, MAX_ACTION))
        return memory.new_tensor(outputs), memory.new_tensor(memories)

    def _plan_in(self, memory: np.ndarray) -> _Plan:
        taken, actions, states = np.split(memory, [1, 1 + self._horizon * self.head.size])
        return _Plan(taken, actions.reshape(self._horizon, -1), states.reshape(self._horizon, -1))

    def _next_action(self, state: torch.Tensor, plan: _Plan) -> np.ndarray:
        """Return the plan's next action, after replacing the plan if it no longer holds."""
        taken = int(plan.taken[0])
        if not self._still_holds(plan, taken, state):
            # The actions that are left move to the front, and the last is repeated.
            steps = np.arange(taken, taken + self._horizon).clip(max=self._horizon - 1)
            search = self._recorded_search if state.is_cpu else self._best_plan
            actions, states = search(state, state.new_tensor(plan.actions[steps]))
            plan.actions[...] = actions.numpy(force=True)
            plan.states[...] = states.numpy(force=True)
            self.searches += 1
            taken = 0
        plan.taken[0] = taken + 1
        return plan.actions[taken]

    def _still_holds(self, plan: _Plan, taken: int, state: torch.Tensor) -> bool:
        if not 0 < taken < math.ceil(KEPT_SHARE * self._horizon):
            return False
        errors = self.model.differences(state, state.new_tensor(plan.states[taken - 1 : taken]))
        return errors.square().mean().item() < self.tolerance**2

    @torch.no_grad()
    def _best_plan(
        self, state: torch.Tensor, earlier: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        plans = self.search.forward(self, state, earlier)
        return plans.actions[:, 0], plans.states[:, 0]

    # The `Imagination` of the search. The learner uses it too.

    def propose(self, states: torch.Tensor) -> torch.Tensor:
        """Return the body's actions, [batch, action width]."""
        outputs = self.body.forward(states)
        if self.is_discrete:
            # These shares are only half as far apart as a Box's bounds, so noise can reorder them.
            return outputs.log_softmax(1).exp() - 0.5
        return outputs.tanh()

    def model_inputs(self, actions: torch.Tensor) -> torch.Tensor:
        """Return planned actions as the model and the critic take them: a choice is one-hot."""
        if not self.is_discrete:
            return actions
        is_highest = (actions == actions.amax(1, keepdim=True)).float()
        # Of equal scores, the head takes the first.
        return is_highest * (is_highest.cumsum(1) == 1)

    def next_states(self, states: torch.Tensor, actions: torch.Tensor) -> torch.Tensor:
        """Return the states that the model expects after these actions."""
        return self.model.next_states(states, self.model_inputs(actions))

    def outcome(
        self, states: torch.Tensor, actions: torch.Tensor, next_states: torch.Tensor
    ) -> Outcome:
        """Return the rewards and the terminations that the model expects of these steps."""
        return self.model.outcome(states, self.model_inputs(actions), next_states)

    def values(self, states: torch.Tensor) -> torch.Tensor:
        """Return the critic's lower estimate for the body's actions, [batch]."""
        return self.critic(states, self.model_inputs(self.propose(states))).amin(0)
