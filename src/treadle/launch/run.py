"""A run folder, as its user sees it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from treadle.launch.text import duration, excerpt, figure, sparkline
from treadle.runtime.folder import RunFolder
from treadle.runtime.groups import Metrics

SAMPLE_ANSWERS = 3


@dataclass(frozen=True)
class Run:
    path: Path

    @property
    def _folder(self) -> RunFolder:
        return RunFolder(Path(self.path))

    @property
    def model_path(self) -> Path:
        """A folder that plain transformers loads."""
        return self._folder.model

    @property
    def metrics(self) -> list[Metrics]:
        """The lines of `metrics.jsonl`: one for each step, after one for step 0 if there is held-out data."""
        return self._folder.metrics.read()

    @property
    def warnings(self) -> list[str]:
        return [line["message"] for line in self._folder.warnings.read()]

    def summary(self) -> str:
        lines = self.metrics
        steps = [line for line in lines if line["step"]]
        evaluations = [line for line in lines if "eval_reward" in line]
        exported = json.loads((self.model_path / "metrics.json").read_text()).get("step", 0)
        paragraphs = [_training(steps, evaluations)] if steps else []
        if len(evaluations) > 1:
            paragraphs += [_held_out(evaluations[0], evaluations[-1]), self._answers(evaluations[0], evaluations[-1])]
        which = "" if lines and exported == lines[-1]["step"] else f" (the best, from step {exported})"
        paragraphs.append(f"Model: {self.model_path}{which}")
        return "\n\n".join(filter(None, paragraphs))

    def _answers(self, first: Metrics, last: Metrics) -> str:
        before, after = (self._folder.episodes.evaluated(line["step"]) for line in (first, last))
        pairs = [(old, new) for old, new in zip(before, after, strict=False) if old[1:4] == new[1:4] and not new.member]
        return "\n".join(
            f"{excerpt(new.detail['messages'][-2]['content'], 110, from_end=True)}\n"
            f"  before  {figure(old.reward)}  {excerpt(old.completion, 90)}\n"
            f"  after   {figure(new.reward)}  {excerpt(new.completion, 90)}"
            for old, new in pairs[:SAMPLE_ANSWERS]
            if len(new.detail["messages"]) > 1
        )


def reward_keys(figures: Metrics) -> dict[str, str]:
    """An evaluation's rewards and their parts, each with a short label."""
    found = (re.fullmatch(r"eval[_/]((?:.+/)?reward(?:/.+)?)", key) for key in figures)
    labels = {key[0]: key[1].replace("reward/", "") for key in found if key}
    return {"eval_reward": "reward"} if len(labels) == 2 and "eval_episodes" in figures else labels


def _training(steps: list[Metrics], evaluations: list[Metrics]) -> str:
    rewards, ends = [line["reward"] for line in steps], max(1, min(5, len(steps) // 2))
    seconds, excluded = sum(line["step_seconds"] for line in steps), sum(line["excluded"] for line in steps)
    evaluating = sum(line["eval_seconds"] for line in evaluations)
    return (
        f"Trained {len(steps)} steps in {duration(seconds)}"
        + (f", and evaluated for {duration(evaluating)}" if evaluations else "")
        + (f". Episodes excluded: {excluded} (see warnings.jsonl)" if excluded else "")
        + f".\nReward {figure(fmean(rewards[:ends]))} {sparkline(rewards)} {figure(fmean(rewards[-ends:]))}"
    )


def _held_out(first: Metrics, last: Metrics) -> str:
    rows = [("Held out", f"step {first['step']}", f"step {last['step']}")]
    rows += [(f"  {label}", figure(first.get(key)), figure(last[key])) for key, label in reward_keys(last).items()]
    width = max(len(row[0]) for row in rows)
    return "\n".join(f"{label:{width}}  {before:>8}  {after:>8}" for label, before, after in rows)
