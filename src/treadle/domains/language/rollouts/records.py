"""Turns a row's trajectories into the episodes that are written or served."""

import json
import math
from collections.abc import Mapping
from typing import Any

from treadle.config.rollouts import RolloutSettings
from treadle.domains.language.rollouts.contexts import contexts_of
from treadle.domains.language.rollouts.models import RolloutModels
from treadle.domains.language.rollouts.rows import RolloutInputs, RolloutRow
from treadle.domains.language.usage import usage_of_run
from treadle.lm.metrics.records import end_reason
from treadle.lm.trajectory import Trajectory, trajectories
from treadle.runtime.groups import Group
from treadle.runtime.security.redaction import redact
from treadle.tasks.data.episode_format import RolloutEpisode, SamplingRecord, to_json_text


class EpisodeRecords:
    """Holds what all of a command's episodes have in common."""

    def __init__(
        self,
        inputs: RolloutInputs,
        models: RolloutModels,
        settings: RolloutSettings,
        fingerprints: Mapping[str, str] | None,
    ) -> None:
        """Episodes with `fingerprints` go into a file, and so have secrets masked in all text."""
        self._models = models
        self._mask_secrets = _unchanged if fingerprints is None else redact
        self._inputs = to_json_text(fingerprints or {})
        self._thresholds = {
            task: spec.pass_threshold(settings.pass_threshold)
            for task, spec in inputs.code.reward_specs.items()
        }
        usage = usage_of_run(inputs.recipe).model_dump(exclude_defaults=True)
        self._usage = self._json_text(usage)
        self._sampling = SamplingRecord(**dict(settings), max_tokens=inputs.recipe.max_tokens)

    def of(self, row: RolloutRow, group: Group) -> list[RolloutEpisode]:
        """Return the episodes of a row that has ended."""
        episodes = trajectories(group)
        sampling = self._sampling.model_copy(update={"samples": len(episodes)})
        return [
            self._record(row, sample, episode, group, sampling)
            for sample, episode in enumerate(episodes)
        ]

    def _record(
        self,
        row: RolloutRow,
        sample: int,
        episode: Trajectory,
        group: Group,
        sampling: SamplingRecord,
    ) -> RolloutEpisode:
        models = self._models
        contexts = contexts_of(
            episode.calls, models.prompt_settings, models.identities, self._mask_secrets
        )
        versions = [context.version for context in contexts if not context.frozen]
        threshold = self._thresholds[row.example.task]
        call_rewards = {
            index: turn.reward for index, turn in episode.turns.items() if turn.reward is not None
        }
        return RolloutEpisode(
            row_number=row.number,
            sample=sample,
            place=_encodable(row.example.place),
            task=row.example.task,
            row=self._json_text(row.example.row.as_written()),
            row_ids=[f"{identity:016x}" for identity in row.identities],
            held_out=row.is_held_out,
            reward=episode.reward,
            passed=episode.reward is not None and episode.reward >= threshold,
            pass_threshold=threshold,
            excluded=episode.failure.reason if episode.failure else "",
            error=_encodable(redact(episode.failure.detail)) if episode.failure else "",
            end_reason=end_reason(episode, group),
            reply=_encodable(self._mask_secrets(episode.last_reply)),
            parts=self._json_text(episode.parts),
            # The user's code may log what a client should not see.
            logged=self._json_text(redact(episode.logged)),
            role_rewards=self._json_text(episode.role_rewards),
            call_rewards=self._json_text(call_rewards),
            events=self._json_text(episode.events),
            version=min(versions, default=group.lease.version),
            contexts=contexts,
            sampling=sampling,
            usage=self._usage,
            inputs=self._inputs,
        )

    def _json_text(self, value: Any) -> str:
        return to_json_text(self._mask_secrets(_as_json(value)))


def _unchanged(value: Any) -> Any:
    return value


def _encodable(text: str) -> str:
    """Write half of a surrogate pair as an escape, since Arrow refuses a file that has one."""
    return text.encode(errors="backslashreplace").decode()


def _as_json(value: Any) -> Any:
    """Return a value in JSON's types. Rows from Python or Parquet may hold any object."""
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    if hasattr(value, "tolist"):
        return _as_json(value.tolist())
    return json.loads(json.dumps(value, default=str))
