"""Several policies' learners as the loop's one. Each moves at its own pace, and none waits for another."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from treadle.errors import RunFailed, UserError
from treadle.lm.learner.annotations import GroupAnnotation
from treadle.lm.learner.learner import LanguageLearner
from treadle.lm.rollout.multi_policy import OnDemand, past_names
from treadle.lm.settings import PolicySettings
from treadle.lm.trajectory import Call, Origin, codec, kept
from treadle.runtime.groups import DROPPED_AS_STALE, PROBE, Group, Lease, Metrics, Update, Work
from treadle.runtime.ranks import Ranks
from treadle.runtime.shards import load_shards, save_shards

POLICIES, PAST = "policies", "past"  # within a checkpoint
REMEMBERED_UPDATES = 1000
NO_LEASE = -1  # the id of a restored group, which must not be taken for one of the batch's


class PolicyLearner:
    """A learner with its own count of versions. Tokens carry the run's steps, so it keeps those at which it changed."""

    def __init__(self, name: str, learner: LanguageLearner, settings: PolicySettings) -> None:
        self._name, self.learner, self._settings = name, learner, settings
        self.version, self._changed_at = 0, list[int]()
        self._waiting: list[
            Group
        ] = []  # they do not age, since its weights stay as they are meanwhile
        self._settled: list[Group] = []  # those that waited when the last step ended
        self._lags: list[int] = []  # of the groups for its next update
        self._dropped = 0

    def take(self, groups: list[Group], step: int) -> None:
        for group in groups:
            if group.lease.work.split == PROBE:
                self.learner.accumulate([group], step)
            elif _calls(group, self._name):
                if (lag := self._lag(group)) > self._settings.staleness:
                    self._dropped += 1
                else:
                    self._waiting.append(group)
                    self._lags.append(lag)
        if self._waiting and self._is_due:  # so the update comes within this step
            groups, self._waiting = self._waiting, []
            self.learner.accumulate(groups, step)

    def _lag(self, group: Group) -> int:
        steps = [
            step
            for call in _calls(group, self._name, [Origin.SAMPLED])
            for _, step in call.versions
        ]
        return sum(changed > min(steps, default=math.inf) for changed in self._changed_at)

    @property
    def _is_due(self) -> bool:
        return len(self._lags) >= self._settings.prompts_per_step

    def update(self, step: int) -> Update:
        metrics: Metrics = {"groups": 0}
        annotations: Mapping[int, Any] = {}
        if self._is_due:
            update = self.learner.update([], step)
            annotations = update.annotations
            metrics = update.metrics | {
                "groups": len(self._lags),
                "staleness_max": max(self._lags),
            }
            self.version, self._lags = self.version + 1, []
            self._changed_at = [*self._changed_at, step][-REMEMBERED_UPDATES:]
        metrics |= {
            "version": self.version,
            "waiting": len(self._waiting),
            DROPPED_AS_STALE: self._dropped,
        }
        self._settled, self._dropped = list(self._waiting), 0
        return Update(metrics, annotations)

    def save(self, folder: Path) -> None:
        """What it took in an unfinished step is left out, since a resumed run repeats that step."""
        folder.mkdir(parents=True, exist_ok=True)
        self.learner.save(folder)
        waiting = [
            [group.lease.order, group.lease.work, codec().encode(group.payload)]
            for group in self._settled
        ]
        if not Ranks().rank:
            state = {"version": self.version, "changed_at": self._changed_at, "waiting": waiting}
            (folder / "state.json").write_text(json.dumps(state))

    def restore(self, folder: Path) -> None:
        self.learner.restore(folder)
        state = json.loads((folder / "state.json").read_text())
        self.version, self._changed_at = state["version"], state["changed_at"]
        self._waiting = [
            Group(Lease(NO_LEASE, Work(*work), 0, math.inf, order), 0, codec().decode(payload))
            for order, work, payload in state["waiting"]
        ]
        self._settled, self._lags = list(self._waiting), list(map(self._lag, self._waiting))


def _calls(group: Group, policy: str, origins: Collection[Origin] = tuple(Origin)) -> list[Call]:
    return [
        call
        for own in kept(group)
        if own.origin in origins
        for call in own.calls
        if call.policy == policy
    ]


class MultiPolicyLearner:
    def __init__(
        self,
        make: Callable[[str], LanguageLearner],
        settings: Mapping[str, PolicySettings],
        at_once: Collection[str],
        *,
        has_adapters: bool,
    ) -> None:
        self._settings, self._has_adapters = settings, has_adapters
        self._trained = [name for name, own in settings.items() if own.is_trained]
        first = [name for name in self._trained if name in at_once]
        self._pupils = OnDemand(lambda name: PolicyLearner(name, make(name), settings[name]), first)
        self._past = {
            past: {
                key: tensor.detach().clone()
                for key, tensor in self._pupils[own.past_of].learner.tensors().items()
            }
            for name, own in settings.items()
            if own.past_of
            for past in past_names(name, own)
        }

    def accumulate(self, groups: list[Group], step: int) -> None:
        for name in self._trained:
            if any(_calls(group, name) for group in groups):
                self._pupils[name].take(groups, step)

    def update(self, groups: list[Group], step: int) -> Update:
        self.accumulate(groups, step)
        by_policy: dict[str, Metrics] = {}
        annotations: dict[int, GroupAnnotation] = {}
        for name in filter(self._pupils.__contains__, self._trained):
            try:
                update: Any = self._pupils[name].update(step)
            except RunFailed as failure:
                if (
                    by_policy
                ):  # after another's update the run is between two steps, and must not be saved
                    raise UserError(f"policies.{name}: {failure}") from None
                raise RunFailed(f"policies.{name}: {failure}") from None
            by_policy[name] = update.metrics
            for lease_id, annotation in update.annotations.items():
                annotations.setdefault(lease_id, GroupAnnotation([])).roles.extend(annotation.roles)
            if by_policy[name]["groups"]:
                self._remember(name)
        return Update(_metrics(by_policy), annotations)

    @torch.no_grad()
    def _remember(self, source: str) -> None:
        """In place of the oldest of its past versions."""
        pupil = self._pupils[source]
        for name, own in self._settings.items():
            if own.past_of == source and pupil.version % own.past_every == 0:
                past = past_names(name, own)[pupil.version // own.past_every % own.past_versions]
                for key, tensor in pupil.learner.tensors().items():
                    self._past[past][key].copy_(tensor)

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return _flat(
            self._past
            | {name: dict(pupil.learner.tensors()) for name, pupil in self._pupils.items()}
        )

    def save(self, checkpoint: Path) -> None:
        for name, pupil in self._pupils.items():
            pupil.save(checkpoint / POLICIES / name)
        if self._past:
            (checkpoint / PAST).mkdir(exist_ok=True)
            save_shards(checkpoint / PAST, Ranks().rank, _flat(self._past), {})

    def restore(self, checkpoint: Path | None) -> None:
        for name in self._trained:
            if checkpoint and (folder := checkpoint / POLICIES / name).exists():
                self._pupils[name].restore(folder)
        if checkpoint and self._past:
            load_shards(checkpoint / PAST, _flat(self._past))

    def exports(self) -> Mapping[str, Callable[[Path], None]]:
        kinds = ("adapter", "model") if self._has_adapters else ("model",)
        return {kind: partial(self._export, kind) for kind in kinds}

    def _export(self, kind: str, folder: Path) -> None:
        for name, pupil in self._pupils.items():
            if write := pupil.learner.exports().get(kind):
                write(folder / name)


def _flat(by_policy: Mapping[str, Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    return {
        f"{name}/{key}": tensor
        for name, tensors in by_policy.items()
        for key, tensor in tensors.items()
    }


def _metrics(by_policy: Mapping[str, Metrics]) -> Metrics:
    """Each policy's own, and for the run's watch what they come to together."""

    def each(key: str) -> list[float]:
        return [metrics[key] for metrics in by_policy.values() if metrics.get(key) is not None]

    together = {
        "grad_norm": math.hypot(*each("grad_norm")),
        "informative_groups": fmean(shares) if (shares := each("informative_groups")) else None,
        "logprob_gap": max(each("logprob_gap"), default=None),
        "packed_tokens": sum(each("packed_tokens")),
    }
    return together | {
        key if key.startswith("role/") else f"policy/{name}/{key}": value
        for name, metrics in by_policy.items()
        for key, value in metrics.items()
    }
