"""Makes several policies' learners look like one to the loop.

Each policy moves at its own pace: it updates once enough rows have called it, and no policy waits
for another. So the run counts steps, and each policy counts its own versions.
"""

import json
import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from treadle.errors import RunFailed, UserError
from treadle.lm.learner.annotations import GroupAnnotation
from treadle.lm.learner.learner import LanguageLearner
from treadle.lm.rollout.multi_policy import OnDemand, past_names
from treadle.lm.settings import PolicySettings
from treadle.lm.trajectory import Origin, codec, kept
from treadle.runtime.groups import DROPPED_AS_STALE, PROBE, Group, Lease, Metrics, Update, Work
from treadle.runtime.migration import marked, upgraded_policy_state
from treadle.runtime.storage.shards import load_shards, save_shards
from treadle.runtime.system.ranks import Ranks

# Folders within a checkpoint.
POLICIES = "policies"
PAST = "past"

REMEMBERED_UPDATES = 1000
# The lease id of a group from a checkpoint. Its annotation must not reach a group of a new batch.
NO_LEASE = -1

Tensors = Mapping[str, torch.Tensor]


class PolicyLearner:
    """One policy's learner, with its own queue of groups and its own count of versions."""

    def __init__(self, name: str, learner: LanguageLearner, settings: PolicySettings) -> None:
        self._name = name
        self._settings = settings
        self.learner = learner
        self.version = 0
        # Tokens are marked with the run's steps. These are the steps at which the policy changed.
        self._changed_at: list[int] = []
        # Groups do not age while they wait, since the policy's weights stay as they are meanwhile.
        self._waiting: list[Group] = []
        self._waiting_after_last_step: list[Group] = []
        # The staleness of each group for its next update, whether it waits or has been started on.
        self._lags: list[int] = []
        self._dropped_count = 0

    def accumulate(self, groups: list[Group], step: int) -> None:
        """Queue the groups that called this policy, and start on them once there are enough."""
        for group in groups:
            if group.lease.work.split == PROBE:
                self.learner.accumulate([group], step)
            elif _calls_policy(group, self._name):
                self._admit(group)
        if self._waiting and self._is_due:
            # The update will come within this step.
            groups = self._waiting
            self._waiting = []
            self.learner.accumulate(groups, step)

    def update(self, step: int) -> Update:
        """End the run's step, with an update of the policy if it has enough groups."""
        update = Update({"groups": 0})
        if self._is_due:
            update = self.learner.update([], step)
            update.metrics.update(groups=len(self._lags), staleness_max=max(self._lags))
            self.version += 1
            self._lags = []
            self._changed_at = [*self._changed_at, step][-REMEMBERED_UPDATES:]
        update.metrics["version"] = self.version
        update.metrics["waiting"] = len(self._waiting)
        update.metrics[DROPPED_AS_STALE] = self._dropped_count
        self._waiting_after_last_step = list(self._waiting)
        self._dropped_count = 0
        return update

    def save(self, folder: Path) -> None:
        """Write the learner and its queue, as they were after the last whole step.

        What came in during an unfinished step is left out, since a resumed run repeats that step.
        """
        folder.mkdir(parents=True, exist_ok=True)
        self.learner.save(folder)
        if Ranks().rank != 0:
            return
        waiting = [
            [group.lease.order, group.lease.work, codec().encode(group.payload)]
            for group in self._waiting_after_last_step
        ]
        state = {"version": self.version, "changed_at": self._changed_at, "waiting": waiting}
        (folder / "state.json").write_text(json.dumps(marked(state)))

    def restore(self, folder: Path) -> None:
        """Load what `save` wrote."""
        self.learner.restore(folder)
        state = upgraded_policy_state(json.loads((folder / "state.json").read_text()), folder)
        self.version = state["version"]
        self._changed_at = state["changed_at"]
        self._waiting = []
        for order, work, payload in state["waiting"]:
            lease = Lease(NO_LEASE, Work(*work), version=0, deadline=math.inf, order=order)
            self._waiting.append(Group(lease, oldest_version=0, payload=codec().decode(payload)))
        self._waiting_after_last_step = list(self._waiting)
        self._lags = [self._lag(group) for group in self._waiting]

    @property
    def _is_due(self) -> bool:
        return len(self._lags) >= self._settings.prompts_per_step

    def _admit(self, group: Group) -> None:
        lag = self._lag(group)
        if lag > self._settings.staleness:
            self._dropped_count += 1
            return
        self._waiting.append(group)
        self._lags.append(lag)

    def _lag(self, group: Group) -> int:
        """Return how often the policy has changed since it sampled its oldest token of a group."""
        sampled_at = []
        for episode in kept(group):
            if episode.origin != Origin.SAMPLED:
                continue
            for call in episode.calls:
                if call.policy == self._name:
                    sampled_at += [step for _, step in call.versions]
        oldest_step = min(sampled_at, default=math.inf)
        return len([step for step in self._changed_at if step > oldest_step])


class MultiPolicyLearner:
    """The loop's learner in a run with several policies. It also keeps their past versions."""

    def __init__(
        self,
        make: Callable[[str], LanguageLearner],
        settings: Mapping[str, PolicySettings],
        at_once: Collection[str],
        *,
        has_adapters: bool,
    ) -> None:
        """`make` builds a policy's learner: now for those in `at_once`, else when it is called."""
        self._settings = settings
        self._has_adapters = has_adapters
        self._trained_names = [name for name, policy in settings.items() if policy.is_trained]

        def make_policy_learner(name: str) -> PolicyLearner:
            return PolicyLearner(name, make(name), settings[name])

        first_names = [name for name in self._trained_names if name in at_once]
        self._policies = OnDemand(make_policy_learner, first_names)

        # The weights of the earlier versions that a `past_of` policy plays. All begin as the start.
        self._snapshots: dict[str, Tensors] = {}
        for name, policy in settings.items():
            if not policy.past_of:
                continue
            tensors = self._policies[policy.past_of].learner.tensors()
            for snapshot_name in past_names(name, policy):
                snapshot = {key: tensor.detach().clone() for key, tensor in tensors.items()}
                self._snapshots[snapshot_name] = snapshot

    def accumulate(self, groups: list[Group], step: int) -> None:
        """Pass part of a batch to each trained policy that it called."""
        for name in self._trained_names:
            if any(_calls_policy(group, name) for group in groups):
                self._policies[name].accumulate(groups, step)

    def update(self, groups: list[Group], step: int) -> Update:
        """Update each policy that has enough groups."""
        # As far as they can, all policies take their gradients before any steps. A failure so far
        # leaves every policy as it was, so that the run can still be saved.
        self.accumulate(groups, step)

        updates: dict[str, Update] = {}
        for name in self._trained_names:
            if name not in self._policies:
                continue
            try:
                updates[name] = self._policies[name].update(step)
            except RunFailed as failure:
                if updates:
                    # After another policy's update the run is between two steps. A run saves
                    # itself after RunFailed, and this one must not.
                    raise UserError(f"policies.{name}: {failure}") from None
                raise RunFailed(f"policies.{name}: {failure}") from None
            if updates[name].metrics["groups"]:
                self._take_snapshots(name)
        return Update(_joint_metrics(updates), _joint_annotations(updates))

    def tensors(self) -> Tensors:
        """Return the weights of every trained policy and snapshot, as "policy/tensor"."""
        trained = {name: policy.learner.tensors() for name, policy in self._policies.items()}
        return _flatten(self._snapshots | trained)

    def save(self, checkpoint: Path) -> None:
        """Write a folder for each policy that has been built, and one for the snapshots."""
        for name, policy in self._policies.items():
            policy.save(checkpoint / POLICIES / name)
        if self._snapshots:
            (checkpoint / PAST).mkdir(exist_ok=True)
            save_shards(checkpoint / PAST, Ranks().rank, _flatten(self._snapshots), {})

    def restore(self, checkpoint: Path | None) -> None:
        """Load what `save` wrote. Without a checkpoint the policies stay as they were built."""
        if checkpoint is None:
            return
        for name in self._trained_names:
            folder = checkpoint / POLICIES / name
            if folder.exists():
                self._policies[name].restore(folder)
        if self._snapshots:
            load_shards(checkpoint / PAST, _flatten(self._snapshots))

    def exports(self) -> Mapping[str, Callable[[Path], None]]:
        """Return the function that writes each result folder, with a subfolder for each policy."""
        kinds = ("adapter", "model") if self._has_adapters else ("model",)
        return {kind: partial(self._export, kind) for kind in kinds}

    def _export(self, kind: str, folder: Path) -> None:
        for name, policy in self._policies.items():
            exports = policy.learner.exports()
            if kind in exports:
                exports[kind](folder / name)

    @torch.no_grad()
    def _take_snapshots(self, updated_name: str) -> None:
        """Wherever one is due, put the updated policy's weights in place of the oldest snapshot."""
        updated = self._policies[updated_name]
        for name, policy in self._settings.items():
            if policy.past_of != updated_name or updated.version % policy.past_every != 0:
                continue
            slot = updated.version // policy.past_every % policy.past_versions
            snapshot = self._snapshots[past_names(name, policy)[slot]]
            for key, tensor in updated.learner.tensors().items():
                snapshot[key].copy_(tensor)


def _calls_policy(group: Group, policy: str) -> bool:
    return any(call.policy == policy for episode in kept(group) for call in episode.calls)


def _flatten(by_policy: Mapping[str, Tensors]) -> dict[str, torch.Tensor]:
    flat = {}
    for name, tensors in by_policy.items():
        for key, tensor in tensors.items():
            flat[f"{name}/{key}"] = tensor
    return flat


def _joint_metrics(updates: Mapping[str, Update]) -> Metrics:
    """Return each policy's metrics under its name, after the totals that the run's checks read."""

    def values_of(key: str) -> list[float]:
        values = [update.metrics.get(key) for update in updates.values()]
        return [value for value in values if value is not None]

    informative_shares = values_of("informative_groups")
    metrics: Metrics = {
        "grad_norm": math.hypot(*values_of("grad_norm")),
        "informative_groups": fmean(informative_shares) if informative_shares else None,
        "logprob_gap": max(values_of("logprob_gap"), default=None),
        "packed_tokens": sum(values_of("packed_tokens")),
    }
    for name, update in updates.items():
        for key, value in update.metrics.items():
            if key.startswith("role/"):
                metrics[key] = value
            else:
                metrics[f"policy/{name}/{key}"] = value
    return metrics


def _joint_annotations(updates: Mapping[str, Update]) -> dict[int, GroupAnnotation]:
    """Return for each group the roles of all the policies that learned from it."""
    joint: dict[int, GroupAnnotation] = {}
    for update in updates.values():
        for lease_id, annotation in update.annotations.items():
            assert isinstance(annotation, GroupAnnotation)
            joint.setdefault(lease_id, GroupAnnotation([])).roles.extend(annotation.roles)
    return joint
