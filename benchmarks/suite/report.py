"""Turns results into tables in Markdown, and into curves."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean, median, variance

from benchmarks.suite.results import cost_to_goal, scores_along
from benchmarks.suite.tasks import FIRST_REPORTING_SEED, TASKS, TUNING_TASKS
from treadle.lm.presets import AUTO

AXES = ("rollouts", "seconds")


@dataclass(frozen=True)
class Runs:
    """The finished runs of one arm on one task, one for each seed."""

    arm: str
    results: list[dict]

    @property
    def scores(self):
        """Return each seed's test score after training."""
        return [result["after"]["score"] for result in self.results]

    @property
    def is_auto(self):
        """Say whether the arm is `auto` or one of its variants."""
        return self.results[0]["settings"]["algorithm"] == AUTO

    @property
    def conditions(self):
        """Return the part of the arm's name that follows its method."""
        return self.arm.partition("+")[2]

    def mean(self, key):
        """Return the mean of one number of the results."""
        return fmean(result[key] for result in self.results)

    def mean_on_test(self, moment, key):
        """Return the mean of a test's number. `moment` is `before` or `after`."""
        return fmean(result[moment][key] for result in self.results)


def grouped(results):
    """Return the finished runs of each arm, by the title of their model, seeds and task.

    Tuning seeds and reporting seeds never share a mean.
    """
    sections = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for result in sorted(results, key=lambda result: list(TASKS).index(result["task"])):
        if "error" not in result:
            sections[_section_of(result)][result["task"]][result["arm"]].append(result)
    groups = {}
    for section, tasks in sorted(sections.items()):
        groups[section] = {}
        for task, arms in tasks.items():
            groups[section][task] = [Runs(arm, arms[arm]) for arm in sorted(arms)]
    return groups


def _section_of(result):
    if result["seed"] >= FIRST_REPORTING_SEED:
        return f"{result['model']}, reporting seeds"
    return f"{result['model']}, tuning seeds"


def _task_title(task):
    if task in TUNING_TASKS:
        return f"{task} (tuning)"
    return task


def markdown_table(rows):
    """Return a table with a column for each key of its rows."""
    header = list(rows[0])
    widths = [max(len(key), *(len(row[key]) for row in rows)) for key in header]
    lines = [header, ["-" * width for width in widths], *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _cost_cell(runs, goal, kind, axis):
    """Return the median cost of reaching the goal, and how many of the seeds reached it."""
    curves = [scores_along(result["curve"], kind, axis) for result in runs.results]
    if not all(curves):
        return "no curve"
    costs = [cost_to_goal(pairs, goal) for pairs in curves]
    reached = f"({sum(map(math.isfinite, costs))} of {len(costs)})"
    if math.isinf(median(costs)):
        return f"never {reached}"
    return f"{median(costs):.0f} {reached}"


def _arm_row(task, runs, goal, kind):
    tokens_before = runs.mean_on_test("before", "tokens")
    tokens_after = runs.mean_on_test("after", "tokens")
    return {
        "Task": _task_title(task),
        "Arm": runs.arm,
        "Seeds": str(len(runs.results)),
        "Before": f"{runs.mean_on_test('before', 'score'):.3f}",
        "Mean": f"{fmean(runs.scores):.3f}",
        "Worst": f"{min(runs.scores):.3f}",
        "Reply tokens": f"{tokens_before:.1f} to {tokens_after:.1f}",
        "Steps": f"{runs.mean('steps'):.0f}",
        "Rollouts": f"{runs.mean('rollouts'):.0f}",
        "Seconds": f"{runs.mean('seconds'):.0f}",
        f"Rollouts to {goal:g}": _cost_cell(runs, goal, kind, "rollouts"),
        f"Seconds to {goal:g}": _cost_cell(runs, goal, kind, "seconds"),
    }


def best_preset(auto, arms):
    """Return the preset with the highest mean under the same conditions, or else under none."""
    for conditions in (auto.conditions, ""):
        presets = [runs for runs in arms if not runs.is_auto and runs.conditions == conditions]
        if presets:
            return max(presets, key=lambda runs: fmean(runs.scores))
    return None


def _difference_cell(first, second):
    """Return the difference of two arms' means, with its standard error over the seeds."""
    difference = f"{fmean(first.scores) - fmean(second.scores):+.3f}"
    if min(len(first.scores), len(second.scores)) < 2:
        return difference
    error = math.sqrt(sum(variance(runs.scores) / len(runs.scores) for runs in (first, second)))
    return f"{difference} ± {error:.3f}"


def _comparison_rows(tasks):
    rows = []
    for task, arms in tasks.items():
        for auto in arms:
            preset = best_preset(auto, arms)
            if not auto.is_auto or preset is None:
                continue
            row = {
                "Task": _task_title(task),
                "Arm": auto.arm,
                "Mean (worst)": f"{fmean(auto.scores):.3f} ({min(auto.scores):.3f})",
                "Best preset": preset.arm,
                "Its mean (worst)": f"{fmean(preset.scores):.3f} ({min(preset.scores):.3f})",
                "Difference ± standard error": _difference_cell(auto, preset),
            }
            rows.append(row)
    return rows


def _bad_runs(results):
    """Return a line for each run that failed, or that ended below its start."""
    lines = []
    for result in results:
        name = f"{result['model']}, {result['task']}, {result['arm']}, seed {result['seed']}"
        if "error" in result:
            lines.append(f"- {name} failed, and is in no mean: {result['error']}")
            continue
        before = result["before"]["score"]
        after = result["after"]["score"]
        if after < before:
            lines.append(f"- {name} ended below its start: {before:.3f} to {after:.3f}")
    return lines


def report(results, goal, kind):
    """Return the report. Costs to the `goal` are read from the curves of that `kind`."""
    parts = []
    for section, tasks in grouped(results).items():
        rows = [_arm_row(task, runs, goal, kind) for task, arms in tasks.items() for runs in arms]
        parts += [f"## {section}", markdown_table(rows)]
        comparisons = _comparison_rows(tasks)
        if comparisons:
            parts.append(markdown_table(comparisons))
    parts.append(f"Costs to {goal:g} are medians over the seeds, on the `{kind}` curve.")
    parts.append("\n".join(_bad_runs(results)) or "No run failed, or ended below its start.")
    return "\n\n".join(parts)


def plot(results, kind, path):
    """Draw each task's curves by rollouts and by seconds, with a colour for each arm.

    A line is one seed's curve, and a dot is its test score after training.
    """
    # It is slow to import, and only this function needs it.
    import matplotlib.pyplot as plt

    plt.rcParams |= {
        "svg.fonttype": "none",
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    panels = []
    for section, tasks in grouped(results).items():
        panels += [(f"{_task_title(task)}: {section}", arms) for task, arms in tasks.items()]
    arm_names = sorted({result["arm"] for result in results})
    figure, charts = plt.subplots(
        len(panels), 2, figsize=(10, 2.4 * len(panels)), layout="constrained", squeeze=False
    )
    for (title, arms), row in zip(panels, charts, strict=True):
        for chart, axis in zip(row, AXES, strict=True):
            for runs in arms:
                _draw_arm(chart, runs, kind, axis, colour=f"C{arm_names.index(runs.arm)}")
            chart.set(xlabel=axis, ylabel=f"score ({kind})", ylim=(-0.03, 1.03))
        row[0].set_title(title, loc="left", parse_math=False)
        row[1].legend(frameon=False, fontsize=7, loc="center left", bbox_to_anchor=(1, 0.5))
    figure.savefig(path, metadata={"Date": None})
    plt.close(figure)


def _draw_arm(chart, runs, kind, axis, colour):
    for result in runs.results:
        pairs = scores_along(result["curve"], kind, axis)
        costs = [cost for cost, _ in pairs]
        scores = [score for _, score in pairs]
        chart.plot(costs, scores, color=colour, linewidth=0.9)
    final_costs = [result["curve"][-1][axis] for result in runs.results]
    chart.plot(final_costs, runs.scores, "o", color=colour, markersize=4, label=runs.arm)
