"""Says in a few paragraphs what a run did."""

import re
from statistics import fmean
from typing import Any

from treadle.config.files import read_recipe
from treadle.config.recipe import is_control
from treadle.console.bottleneck import evaluation_seconds, time_report
from treadle.console.log_estimates import evidence_lines
from treadle.console.text import count, excerpt, format_duration, format_number, sparkline
from treadle.console.verdict import Verdict, before_and_after, outcome, why_stopped
from treadle.runtime.groups import DROPPED_AS_STALE, VALIDATION, Metrics
from treadle.runtime.metrics.ranking import unscored_episodes
from treadle.runtime.storage.episodes import EpisodeRecord
from treadle.runtime.storage.folder import ROWS_CHANGED_AT, RunFolder
from treadle.runtime.storage.warning_log import ENDED_AT
from treadle.tasks.messages import text_with_calls

SAMPLE_ANSWERS = 3
PROMPT_WIDTH = 110  # characters
REPLY_WIDTH = 90  # characters
ONE_ANSWER = (
    "Every scored row got this same answer, so the model is only guessing. Train for longer; "
    "if the rows have answers, --algorithm sft is far quicker."
)
# A warning first says what is wrong. Its consequence and its advice follow one of these.
END_OF_PROBLEM = re.compile(r", so |, and |[.:]\s")
# This matches `eval_reward`, a part such as `eval_reward/f1`, and a set's `eval/hard/reward`.
EVAL_REWARD_KEY = re.compile(r"eval[_/]((?:.+/)?reward(?:/.+)?)")


def summary(folder: RunFolder) -> str:
    """Return the text that a run prints when it ends."""
    lines = folder.metrics.read()
    # The line of step 0 holds only the first evaluation.
    steps = [line for line in lines if line["step"]]
    change = folder.last_change()
    changed_at = change.get("step", 0)
    rows_changed_at = folder.metadata().get(ROWS_CHANGED_AT, 0)

    verdict = folder.verdict()
    paragraphs = [outcome(verdict)]
    last_step = 0
    if steps:
        last_step = steps[-1]["step"]
        curve = _curve(steps, after_step=max(changed_at, rows_changed_at))
        all_lines = [*lines, *folder.changes.read()]
        totals = _totals(steps, all_lines)
        paragraphs.append("\n".join(filter(None, [totals, why_stopped(verdict), curve])))
        paragraphs.append(time_report(steps, all_lines, read_recipe(folder.recipe)))
        paragraphs.append(_ended_warnings(folder))
    if change:
        paragraphs.append(
            f"Changed at step {changed_at}: {'; '.join(change['changed'])}. "
            "Scores from before that are left out."
        )
    if rows_changed_at > changed_at:
        paragraphs.append(
            f"The training rows changed at step {rows_changed_at}, so the curve begins there."
        )
    paragraphs.extend(_evaluations(folder, verdict))
    if "estimates" in verdict:
        paragraphs.append("\n".join(evidence_lines(verdict)))
    paragraphs.append(_earlier_stages(folder))
    paragraphs.append(_model(folder, last_step))
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)


def rows_scored(metrics: Metrics) -> str:
    """Say what kind of rows an evaluation's reward was measured on."""
    if metrics.get("eval_trained_rows"):
        return "training rows"
    return "held out"


def reward_labels(metrics: Metrics) -> dict[str, str]:
    """Return a short label for each of an evaluation's rewards and their parts, by metric key."""
    labels = {}
    for key in metrics:
        match = EVAL_REWARD_KEY.fullmatch(key)
        if not match or "/task/" in key or "_task/" in key:
            continue
        # A part goes by its own name, unless that name is "reward" too.
        label = re.sub("reward/(?!reward$)", "", match[1])
        set_prefix = key.partition("/reward")[0]
        if metrics.get(f"{set_prefix}/trained_rows") and not metrics.get("eval_trained_rows"):
            label += " (training rows)"
        labels[key] = label

    if len(labels) == 2 and "eval_episodes" in metrics:
        # The reward has a single part, which would only repeat it.
        return {"eval_reward": "reward"}
    return labels


def main_metric(step: Metrics) -> str:
    """Return the key that shows progress: the loss if the run only imitates, else the reward."""
    if "loss" in step:
        return "loss"
    return "reward"


def _totals(steps: list[Metrics], lines: list[Metrics]) -> str:
    """Say how long the run trained, and what it lost or spent on the way."""

    def total(key: str) -> float:
        """Return a metric's sum over all steps."""
        return sum(step.get(key, 0) for step in steps)

    last = steps[-1]
    seconds = total("step_seconds")
    trained = f"Trained {count(len(steps), 'step')} in {format_duration(seconds)}"
    env_steps = last.get("env_steps")
    if env_steps:
        trained += f" ({env_steps:,} environment steps, {env_steps / seconds:,.0f} a second)"
    elif env_steps == 0:
        trained += f" ({last['updates']:,} updates)"
    eval_seconds = evaluation_seconds(lines)
    if eval_seconds:
        trained += f", and evaluated for {format_duration(eval_seconds)}"

    sentences = [trained]
    if total("excluded"):
        sentences.append(f"Episodes excluded: {total('excluded')} (see warnings.jsonl)")
    if total(DROPPED_AS_STALE):
        sentences.append(f"Rows dropped as stale: {total(DROPPED_AS_STALE)}")
    if "late_actions" in last:
        sentences.append(f"Late actions: {total('late_actions')}")
    if total("cost"):
        sentences.append(f"Workers cost {total('cost'):,.4g}")
    return f"{'. '.join(sentences)}."


def _ended_warnings(folder: RunFolder) -> str:
    """Say which warnings no longer apply, without their advice."""
    lines = []
    for warning in folder.warnings.ended():
        problem = END_OF_PROBLEM.split(warning["message"])[0]
        if problem.count("(") > problem.count(")"):
            problem = problem.rpartition("(")[0]
        quoted = excerpt(problem, PROMPT_WIDTH)
        lines.append(f'The warning "{quoted}" has not applied since step {warning[ENDED_AT]}.')
    return "\n".join(lines)


def _curve(steps: list[Metrics], after_step: int) -> str:
    """Draw the reward or loss after the step at which its meaning last changed."""
    key = main_metric(steps[-1])
    comparable = [step for step in steps if step["step"] > after_step]
    if not comparable:
        comparable = steps[-1:]
    values = [step[key] for step in comparable if step.get(key) is not None]
    if not values:
        return "No episode ended."

    window = max(1, min(5, len(values) // 2))
    start = format_number(fmean(values[:window]))
    end = format_number(fmean(values[-window:]))
    text = f"{key.title()} {start} {sparkline(values)} {end}"
    if window > 1:
        text += f" (means of the first and last {window} steps)"
    return text


def _evaluations(folder: RunFolder, verdict: Verdict) -> list[str]:
    """Compare the first evaluation with the last and the kept model's, if they were made alike."""
    evaluations = folder.evaluations()
    if not evaluations:
        return []
    if len(evaluations) == 1 and not folder.last_change():
        return [before_and_after(verdict)]

    first = evaluations[0]
    last = evaluations[-1]
    kept = last
    if _is_model_scored(folder):
        kept = folder.model_metrics()
    by_step = {evaluation["step"]: evaluation for evaluation in (first, last, kept)}
    table = _evaluation_table([by_step[step] for step in sorted(by_step)])
    if kept["step"] == first["step"]:
        return [table, before_and_after(verdict)]
    samples = _sample_answers(folder, first["step"], kept["step"], has_verdict=bool(verdict))
    return [table, before_and_after(verdict), samples]


def _is_model_scored(folder: RunFolder) -> bool:
    """Say whether the weights in `model/` themselves have a score, under the present scoring."""
    record = folder.model_metrics()
    return "eval_reward" in record and folder.has_current_scoring(record)


def _evaluation_table(evaluations: list[Metrics]) -> str:
    """Return a table with a column for each evaluation and a row for each reward."""

    def scores(key: str) -> list[str]:
        """Return the cells of one metric's row."""
        return [format_number(evaluation.get(key)) for evaluation in evaluations]

    latest = evaluations[-1]
    headings = [f"step {evaluation['step']}" for evaluation in evaluations]
    rows = [[rows_scored(latest).capitalize(), *headings]]
    for key, label in reward_labels(latest).items():
        rows.append([f"  {label}", *scores(key)])
    if all("eval_data_reward" in evaluation for evaluation in evaluations):
        rows.append(["  the data's", *scores("eval_data_reward")])
    excluded = [unscored_episodes(evaluation) for evaluation in evaluations]
    if any(excluded):
        rows.append(["  excluded episodes", *map(str, excluded)])

    lines = _aligned(rows)
    if any(excluded):
        lines.append(
            "An excluded episode counts as the lowest score. warnings.jsonl says why they failed."
        )
    return "\n".join(lines)


def _aligned(rows: list[list[str]]) -> list[str]:
    """Return a line for each row, with its label on the left and its cells on the right."""
    label_width = max(len(label) for label, *_ in rows)
    lines = []
    for label, *cells in rows:
        columns = "".join(f" {cell:>9}" for cell in cells)
        lines.append(f"{label:{label_width}}{columns}")
    return lines


def _sample_answers(
    folder: RunFolder, first_step: int, last_step: int, *, has_verdict: bool
) -> str:
    """Show a few held-out rows as they were answered at these two steps."""
    before = _first_episodes(folder, first_step)
    after = _first_episodes(folder, last_step)
    shared_rows = [row for row in after if row in before]

    lines = []
    for row in shared_rows[:SAMPLE_ANSWERS]:
        lines.append(excerpt(after[row].prompt, PROMPT_WIDTH, from_end=True))
        lines.append(f"  before  {format_number(before[row].reward)}  {_last_reply(before[row])}")
        lines.append(f"  after   {format_number(after[row].reward)}  {_last_reply(after[row])}")
    # A verdict has said this already, in the first line.
    if not has_verdict and _is_guessing(list(after.values())):
        lines.append(ONE_ANSWER)
    return "\n".join(lines)


def _first_episodes(folder: RunFolder, step: int) -> dict[tuple[str, int], EpisodeRecord]:
    """Return each row's first conversation in an evaluation, by its split and row."""
    episodes = {}
    for episode in folder.episodes.evaluated(step):
        is_first_test = not episode.member and episode.split != VALIDATION
        if is_first_test and episode.detail.get("messages"):
            episodes[episode.split, episode.row] = episode
    return episodes


def _is_guessing(episodes: list[EpisodeRecord]) -> bool:
    """Return True if all rows got one answer, which suited some better than others."""
    answers = set()
    for episode in episodes:
        answers.add(tuple(call["text"] for call in _trained_calls(episode)))
    rewards = {episode.reward for episode in episodes if episode.reward is not None}
    return len(answers) == 1 and len(rewards) > 1


def _trained_calls(episode: EpisodeRecord) -> list[dict[str, Any]]:
    return [call for call in episode.detail["calls"] if not call.get("is_frozen")]


def _last_reply(episode: EpisodeRecord) -> str:
    """Return an excerpt of the last reply, or of each role's. Frozen policies' are left out."""
    if episode.detail["calls"] and not _trained_calls(episode):
        return "(it ended before the model's turn)"
    replies = {}
    for conversation in episode.detail.get("conversations", ()):
        call = episode.detail["calls"][conversation["call"]]
        if not call.get("is_frozen"):
            replies[call["role"]] = text_with_calls(conversation["messages"][-1])
    if not replies:
        return excerpt(episode.completion, REPLY_WIDTH)
    width = REPLY_WIDTH // len(replies)
    return "  |  ".join(f"{role}: {excerpt(reply, width)}" for role, reply in replies.items())


def _earlier_stages(folder: RunFolder) -> str:
    if not folder.plan.exists():
        return ""
    stages = read_recipe(folder.plan)["stages"]
    stage_folders = [RunFolder(folder.plan.parent / stage["name"]) for stage in stages[:-1]]
    return "\n".join(_stage_line(stage_folder) for stage_folder in stage_folders)


def _stage_line(stage: RunFolder) -> str:
    """Say where an earlier stage is, and how the model that it passed on had improved."""
    line = f"Before this: {stage.path}"
    evaluations = stage.evaluations()
    if not evaluations:
        return line
    start = evaluations[0]["eval_reward"]
    if not _is_model_scored(stage):
        return f"{line}, whose model has not been scored"
    end = stage.model_metrics()["eval_reward"]
    return f"{line}, {rows_scored(evaluations[-1])} {format_number(start)} to {format_number(end)}"


def _model(folder: RunFolder, last_step: int) -> str:
    """Say where the delivered model is, and which step it is from if not the last."""
    policy_folders = sorted(str(config.parent) for config in folder.model.glob("*/config.json"))
    if policy_folders:
        location = f"Models: {', '.join(policy_folders)}"
    else:
        location = f"Model: {folder.model}"

    step = folder.model_metrics().get("step", last_step)
    if folder.model_metrics() and folder.evaluations() and not _is_model_scored(folder):
        return f"{location} (from step {step}). It has not been scored: `treadle eval` does that."
    if step == last_step:
        return location
    if step == 0:
        return f"{location} (the best, from step 0). {_why_the_start_is_kept(folder)}"
    return f"{location} (the best, from step {step})"


def _why_the_start_is_kept(folder: RunFolder) -> str:
    recipe = read_recipe(folder.recipe)
    reason = "No trained step scored as well"
    if "cost_limit" in recipe:
        reason += " within the cost limit"
    if is_control(recipe) and "model" not in recipe:
        return f"{reason}, so it is untrained."
    return f"{reason}, so it is the model that you gave."
