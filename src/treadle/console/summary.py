"""What a run did, in a few paragraphs."""

import re
from statistics import fmean

from treadle.config.files import read_recipe
from treadle.console.bottleneck import time_report
from treadle.console.text import count, duration, excerpt, figure, sparkline
from treadle.runtime.best import unscored_episodes
from treadle.runtime.episodes import EpisodeRecord
from treadle.runtime.folder import ROWS_CHANGED_AT, RunFolder
from treadle.runtime.groups import DROPPED_AS_STALE, Metrics

SAMPLE_ANSWERS = 3
ONE_ANSWER = (
    "Every scored row got this same answer, so the model is only guessing. Train for longer; "
    "if the rows have answers, --algorithm sft is far quicker."
)


def summary(folder: RunFolder) -> str:
    lines = folder.metrics.read()
    steps = [line for line in lines if line["step"]]
    change = folder.last_change()
    rows_changed_at = folder.facts().get(ROWS_CHANGED_AT, 0)
    paragraphs = []
    if steps:
        evaluations = [line for line in (*lines, *folder.changes.read()) if "eval_reward" in line]
        comparable = [
            line for line in steps if line["step"] > max(change.get("step", 0), rows_changed_at)
        ]
        curve = _curve(comparable or steps[-1:], "loss" if "loss" in steps[-1] else "reward")
        paragraphs += [
            f"{_training(steps, evaluations)}\n{curve}",
            time_report(steps, read_recipe(folder.recipe)),
        ]
    if change:
        paragraphs.append(
            f"Changed at step {change['step']}: {'; '.join(change['changed'])}. Scores from before that are left out."
        )
    if rows_changed_at > change.get("step", 0):
        paragraphs.append(
            f"The training rows changed at step {rows_changed_at}, so the curve begins there."
        )
    paragraphs += _evaluations(folder)
    paragraphs += [_earlier_stages(folder), _model(folder, steps[-1]["step"] if steps else 0)]
    return "\n\n".join(filter(None, paragraphs))


def _evaluations(folder: RunFolder) -> list[str]:
    """Compare the first evaluation with the last and with that of the kept model, where they were made alike."""
    evaluations = folder.evaluations()
    if len(evaluations) < (1 if folder.last_change() else 2):
        return []
    first, last = evaluations[0], evaluations[-1]
    exported = folder.exported()
    kept = exported if "eval_reward" in exported and folder.is_scored_as_now(exported) else last
    table = _held_out({line["step"]: line for line in (first, last, kept)})
    if kept["step"] == first["step"]:
        return [table]
    return [table, _answers(folder, first["step"], kept["step"])]


def _model(folder: RunFolder, last_step: int) -> str:
    several = sorted(str(config.parent) for config in folder.model.glob("*/config.json"))
    model = f"Models: {', '.join(several)}" if several else f"Model: {folder.model}"
    step = folder.exported().get("step", last_step)
    if step == last_step:
        return model
    if step == 0:
        return f"{model} (the best, from step 0). No trained step scored as well, so it is the model that you gave."
    return f"{model} (the best, from step {step})"


def _training(steps: list[Metrics], evaluations: list[Metrics]) -> str:
    def total(key: str) -> float:
        return sum(line.get(key, 0) for line in steps)

    last, seconds = steps[-1], total("step_seconds")
    trained = f"Trained {count(len(steps), 'step')} in {duration(seconds)}"
    if env_steps := last.get("env_steps"):
        trained += f" ({env_steps:,} environment steps, {env_steps / seconds:,.0f} a second)"
    elif env_steps == 0:
        trained += f" ({last['updates']:,} updates)"
    if evaluations:
        trained += (
            f", and evaluated for {duration(sum(line['eval_seconds'] for line in evaluations))}"
        )
    sentences = [
        trained,
        f"Episodes excluded: {total('excluded')} (see warnings.jsonl)" if total("excluded") else "",
        f"Rows dropped as stale: {total(DROPPED_AS_STALE)}" if total(DROPPED_AS_STALE) else "",
        f"Late actions: {total('late_actions')}" if "late_actions" in last else "",
        f"Workers cost {total('cost'):,.4g}" if total("cost") else "",
    ]
    return f"{'. '.join(filter(None, sentences))}."


def _curve(steps: list[Metrics], key: str) -> str:
    if not (rewards := [line[key] for line in steps if line.get(key) is not None]):
        return "No episode ended."
    ends = max(1, min(5, len(rewards) // 2))
    note = f" (means of the first and last {ends} steps)" if ends > 1 else ""
    return f"{key.title()} {figure(fmean(rewards[:ends]))} {sparkline(rewards)} {figure(fmean(rewards[-ends:]))}{note}"


def _held_out(by_step: dict[int, Metrics]) -> str:
    by_step = dict(sorted(by_step.items()))
    rows = [
        [rows_scored(by_step[max(by_step)]).capitalize(), *(f"step {step}" for step in by_step)]
    ]
    for key, label in reward_keys(by_step[max(by_step)]).items():
        rows.append([f"  {label}", *(figure(line.get(key)) for line in by_step.values())])
    if all("eval_data_reward" in line for line in by_step.values()):
        rows.append(
            ["  the data's", *(figure(line["eval_data_reward"]) for line in by_step.values())]
        )
    excluded = [unscored_episodes(line) for line in by_step.values()]
    if any(excluded):
        rows.append(["  excluded episodes", *map(str, excluded)])
    width = max(len(row[0]) for row in rows)
    lines = [
        f"{label:{width}}" + "".join(f" {cell:>9}" for cell in cells) for label, *cells in rows
    ]
    if any(excluded):
        lines.append(
            "An excluded episode counts as the lowest score. warnings.jsonl says why they failed."
        )
    return "\n".join(lines)


def rows_scored(metrics: Metrics) -> str:
    """Say what kind of rows an evaluation's reward was measured on."""
    return "training rows" if metrics.get("eval_trained_rows") else "held out"


def reward_keys(metrics: Metrics) -> dict[str, str]:
    """An evaluation's rewards and their parts, each with a short label."""
    found = (
        re.fullmatch(r"eval[_/]((?:.+/)?reward(?:/.+)?)", key)
        for key in metrics
        if "/task/" not in key and "_task/" not in key
    )
    labels = {key[0]: re.sub("reward/(?!reward$)", "", key[1]) for key in found if key}
    for key in labels:
        if metrics.get(key.partition("/reward")[0] + "/trained_rows") and not metrics.get(
            "eval_trained_rows"
        ):
            labels[key] += " (training rows)"
    return {"eval_reward": "reward"} if len(labels) == 2 and "eval_episodes" in metrics else labels


def _answers(folder: RunFolder, first: int, last: int) -> str:
    """A few held-out rows, as they were answered at these two steps."""
    before, after = (
        {
            (e.split, e.row): e
            for e in folder.episodes.evaluated(step)
            if not e.member and e.detail.get("messages")
        }
        for step in (first, last)
    )
    shown = [
        f"{excerpt(after[row].prompt, 110, from_end=True)}\n"
        f"  before  {figure(before[row].reward)}  {_replies(before[row])}\n"
        f"  after   {figure(after[row].reward)}  {_replies(after[row])}"
        for row in [row for row in after if row in before][:SAMPLE_ANSWERS]
    ]
    answers = {tuple(call["text"] for call in own.detail["calls"]) for own in after.values()}
    rewards = {own.reward for own in after.values()}
    return "\n".join([*shown, *[ONE_ANSWER] * (len(answers) == 1 and len(rewards - {None}) > 1)])


def _replies(record: EpisodeRecord) -> str:
    """The last one; of a team, each role's."""
    talks = record.detail.get("conversations", ())
    last = {
        record.detail["calls"][own["call"]]["role"]: own["messages"][-1]["content"] for own in talks
    }
    by_role = "  |  ".join(
        f"{role}: {excerpt(text, 90 // len(last))}" for role, text in last.items()
    )
    return by_role or excerpt(record.completion, 90)


def _earlier_stages(folder: RunFolder) -> str:
    lines = []
    for stage in read_recipe(folder.plan)["stages"][:-1] if folder.plan.exists() else ():
        own = RunFolder(folder.plan.parent / stage["name"])
        scores = [figure(line["eval_reward"]) for line in own.evaluations()]
        kept = own.exported().get("eval_reward")
        scores += [] if kept is None else [figure(kept)]
        line = f"Before this: {own.path}"
        if own.evaluations():
            line += f", {rows_scored(own.evaluations()[-1])} {scores[0]} to {scores[-1]}"
        lines.append(line)
    return "\n".join(lines)
