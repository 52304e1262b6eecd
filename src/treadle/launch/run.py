"""A run folder, as its user sees it."""

import re
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from treadle.launch.bottleneck import time_report
from treadle.launch.recipe_file import read_recipe
from treadle.launch.text import count, duration, excerpt, figure, sparkline
from treadle.runtime.episodes import EpisodeRecord
from treadle.runtime.folder import RunFolder, refuse_newer_format
from treadle.runtime.groups import DROPPED_AS_STALE, Metrics

SAMPLE_ANSWERS = 3


@dataclass(frozen=True)
class Run:
    path: Path

    def __fspath__(self) -> str:
        """A run stands in for its path."""
        return str(self.path)

    @property
    def _folder(self) -> RunFolder:
        folder = RunFolder(Path(self.path))
        refuse_newer_format(folder.facts(), folder.path)
        return folder

    @property
    def model_path(self) -> Path:
        """For plain transformers, or for a control run `treadle.load`. Several policies each have a folder in it."""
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
        exported = self._folder.exported()
        is_last = exported.get("step", 0) == (steps[-1]["step"] if steps else 0)
        paragraphs = [_training(steps, evaluations)] if steps else []
        paragraphs += [time_report(steps, read_recipe(self._folder.recipe))] if steps else []
        if len(evaluations) > 1:
            first, last = evaluations[0], evaluations[-1]
            kept = last if is_last else exported
            paragraphs += [_held_out({line["step"]: line for line in (first, kept, last)}), self._answers(first, kept)]
        paragraphs.append(self._earlier_stages())
        several = sorted(str(own.parent) for own in self.model_path.glob("*/config.json"))
        paragraphs.append(
            (f"Models: {', '.join(several)}" if several else f"Model: {self.model_path}")
            + ("" if is_last else f" (the best, from step {exported['step']})")
        )
        return "\n\n".join(filter(None, paragraphs))

    def _earlier_stages(self) -> str:
        plan, lines = self._folder.plan, []
        for stage in read_recipe(plan)["stages"][:-1] if plan.exists() else ():
            metrics = Run(home := plan.parent / stage["name"]).metrics
            scores = [figure(line["eval_reward"]) for line in metrics if "eval_reward" in line]
            lines.append(f"Before this: {home}" + (f", held out {scores[0]} to {scores[-1]}" if scores else ""))
        return "\n".join(lines)

    def _answers(self, first: Metrics, last: Metrics) -> str:
        before, after = (
            {
                (e.split, e.row): e
                for e in self._folder.episodes.evaluated(line["step"])
                if not e.member and e.detail.get("messages")
            }
            for line in (first, last)
        )
        return "\n".join(
            f"{excerpt(after[row].prompt, 110, from_end=True)}\n"
            f"  before  {figure(before[row].reward)}  {_replies(before[row])}\n"
            f"  after   {figure(after[row].reward)}  {_replies(after[row])}"
            for row in [row for row in after if row in before and first["step"] != last["step"]][:SAMPLE_ANSWERS]
        )


def _replies(record: EpisodeRecord) -> str:
    """The last one; of a team, each role's."""
    talks = record.detail.get("conversations", ())
    last = {record.detail["calls"][own["call"]]["role"]: own["messages"][-1]["content"] for own in talks}
    return "  |  ".join(f"{role}: {excerpt(text, 90 // len(last))}" for role, text in last.items()) or excerpt(
        record.completion, 90
    )


def reward_keys(figures: Metrics) -> dict[str, str]:
    """An evaluation's rewards and their parts, each with a short label."""
    found = (
        re.fullmatch(r"eval[_/]((?:.+/)?reward(?:/.+)?)", key)
        for key in figures
        if "/task/" not in key and "_task/" not in key
    )
    labels = {key[0]: re.sub("reward/(?!reward$)", "", key[1]) for key in found if key}
    return {"eval_reward": "reward"} if len(labels) == 2 and "eval_episodes" in figures else labels


def _training(steps: list[Metrics], evaluations: list[Metrics]) -> str:
    env_steps = steps[-1].get("env_steps")
    seconds, excluded = sum(line["step_seconds"] for line in steps), sum(line.get("excluded", 0) for line in steps)
    stale = sum(line.get(DROPPED_AS_STALE, 0) for line in steps)
    evaluating = sum(line["eval_seconds"] for line in evaluations)
    return (
        f"Trained {count(len(steps), 'step')} in {duration(seconds)}"
        + (f" ({env_steps:,} environment steps, {env_steps / seconds:,.0f} a second)" if env_steps else "")
        + (f" ({steps[-1]['updates']:,} updates)" if env_steps == 0 else "")
        + (f", and evaluated for {duration(evaluating)}" if evaluations else "")
        + (f". Episodes excluded: {excluded} (see warnings.jsonl)" if excluded else "")
        + (f". Rows dropped as stale: {stale}" if stale else "")
        + (
            f". Late actions: {sum(line.get('late_actions', 0) for line in steps)}"
            if "late_actions" in steps[-1]
            else ""
        )
        + (f". Workers cost {cost:,.4g}" if (cost := sum(line.get("cost", 0) for line in steps)) else "")
        + f".\n{_curve(steps, 'loss' if 'loss' in steps[-1] else 'reward')}"
    )


def _curve(steps: list[Metrics], key: str) -> str:
    if not (rewards := [line[key] for line in steps if line.get(key) is not None]):
        return "No episode ended."
    ends = max(1, min(5, len(rewards) // 2))
    note = f" (means of the first and last {ends} steps)" if ends > 1 else ""
    return f"{key.title()} {figure(fmean(rewards[:ends]))} {sparkline(rewards)} {figure(fmean(rewards[-ends:]))}{note}"


def _held_out(by_step: dict[int, Metrics]) -> str:
    rows = [["Held out", *(f"step {step}" for step in by_step)]]
    for key, label in reward_keys(by_step[max(by_step)]).items():
        rows.append([f"  {label}", *(figure(line.get(key)) for line in by_step.values())])
    if all("eval_data_reward" in line for line in by_step.values()):
        rows.append(["  the data's", *(figure(line["eval_data_reward"]) for line in by_step.values())])
    width = max(len(row[0]) for row in rows)
    return "\n".join(f"{label:{width}}" + "".join(f" {cell:>9}" for cell in cells) for label, *cells in rows)
