"""The suite's tasks. Each gives training its rows and its reward, and keeps test rows apart."""

import csv
import json
import random
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import treadle
from benchmarks.suite import generated

EXAMPLES = Path(treadle.__file__).with_name("examples")
REWARDS = Path(__file__).with_name("rewards.py")
STONES = Path(__file__).with_name("stones.py")

# Defaults may be chosen by looking at these tasks and seeds. Figures come from the others.
TUNING_TASKS = ("orders_hidden", "skewed_labels", "rare_reward", "reasoning")
TUNING_SEEDS = range(10)
FIRST_REPORTING_SEED = 100

TEST_ROWS = 200
MAJORITY_SHARE = 0.7
SLOTS_SYSTEM = "Give the request's slots as one JSON object. The keys are: {}."
LABELS_SYSTEM = "Reply with the label of the request only. The labels are: {}."


@dataclass(frozen=True)
class Task:
    """One task of the suite.

    Attributes:
        data: The training rows.
        test: The rows that score a model. No run sees them.
        scoring: The settings that name the reward or the task function, unless Treadle picks them.
        metric: The metric that is the task's score.
        token_limit: A limit that fits any good reply. It is given to the fixed presets and to the
            starting model's test, but never to `auto`.
        has_answers: Whether the rows hold replies that `sft` can imitate.
        warm_up: The settings of a supervised run that makes the starting model, if there is one.
    """

    data: list[dict]
    test: list[dict]
    scoring: dict
    metric: str = "reward"
    token_limit: int = 12
    has_answers: bool = False
    warm_up: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Sources:
    """Where the tasks' rows come from.

    Attributes:
        snips: The folder of SNIPS, with train.csv, test.csv, slots-train.jsonl, slots-test.jsonl.
        is_small: Whether to use the smaller variants, whose words the stand-in knows.
    """

    snips: Path | None = None
    is_small: bool = False

    def snips_rows(self, name):
        """Return the rows of one of SNIPS's files."""
        if self.snips is None or not (self.snips / name).is_file():
            raise treadle.UserError(
                f"This task needs {name} of SNIPS. Give the folder that holds it with --snips."
            )
        return read_rows(self.snips / name)


def read_rows(path):
    """Return the rows of a CSV or JSONL file."""
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            return list(csv.DictReader(file))
        return [json.loads(line) for line in file]


def generate(make_row, training_rows=1000, test_rows=TEST_ROWS):
    """Return training rows and test rows that have no row in common."""
    rows = generated.distinct_rows(make_row, training_rows + test_rows)
    return rows[test_rows:], rows[:test_rows]


def orders(sources):
    """Extract one word from a note. The model begins with whole sentences."""
    if sources.is_small:
        data, test = generate(generated.order_row)
    else:
        data = read_rows(EXAMPLES / "orders/train.jsonl")
        test = read_rows(EXAMPLES / "orders/test.jsonl")
    # The weight 0 only logs the exact match.
    scoring = {"reward": ["f1", "exact"], "reward_weights": [1, 0]}
    return Task(data, test, scoring, metric="reward/exact", has_answers=True)


def orders_hidden(sources):
    """Do the same without the answer column, so that only exploration finds the answers."""
    with_answers = orders(sources)
    data = [{"prompt": row["prompt"]} for row in with_answers.data]
    test = [{"prompt": row["prompt"]} for row in with_answers.test]
    return Task(data, test, {"reward": f"{REWARDS}:hidden_order"}, metric="reward/exact")


def label_tables(sources):
    """Return a training table and a balanced test table, each with `text` and `label`."""
    if sources.is_small:
        data, test = generate(generated.intent_row, training_rows=2100, test_rows=350)
    else:
        data = sources.snips_rows("train.csv")
        test = sources.snips_rows("test.csv")
    rows_by_label = by_label(test)
    rows_of_each = min(len(rows) for rows in rows_by_label.values())
    balanced = [row for rows in rows_by_label.values() for row in rows[:rows_of_each]]
    return data, balanced


def by_label(table):
    """Return a table's rows for each label, in the labels' alphabetical order."""
    rows = defaultdict(list)
    for row in table:
        rows[row["label"]].append(row)
    return dict(sorted(rows.items()))


def with_system(system, text, answer):
    """Return a row whose prompt has an instruction as its system message."""
    prompt = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    return {"prompt": prompt, "answer": answer}


def labels_task(data, test, sources):
    """Return the task of naming the label of each text in a table.

    A real model gets the plain table, so Treadle picks the columns, the instruction and the reward.
    The stand-in understands only the instruction that it was pretrained on.
    """
    if not sources.is_small:
        return Task(data, test, scoring={}, has_answers=True)
    system = LABELS_SYSTEM.format(", ".join(by_label(data)))
    data = [with_system(system, row["text"], row["label"]) for row in data]
    test = [with_system(system, row["text"], row["label"]) for row in test]
    return Task(data, test, {"reward": "exact"}, has_answers=True)


def labels(sources):
    """Name one of seven labels. The model begins with next to no reward."""
    return labels_task(*label_tables(sources), sources)


def skewed_labels(sources):
    """Do the same where one label has 70% of the training rows, which invites a collapse."""
    table, test = label_tables(sources)
    majority, *minorities = by_label(table).values()
    minority_rows = len(majority) * (1 - MAJORITY_SHARE) / MAJORITY_SHARE
    rows_of_each = round(minority_rows / len(minorities))
    data = list(majority)
    for rows in minorities:
        data += rows[:rows_of_each]
    random.Random(0).shuffle(data)
    return labels_task(data, test, sources)


def slots(sources):
    """Write a request's slots as JSON. A reply has many tokens, and gets partial credit."""
    if sources.is_small:
        data, test = generate(generated.booking_row)
    else:
        data = sources.snips_rows("slots-train.jsonl")
        test = sources.snips_rows("slots-test.jsonl")
    keys = sorted({key for row in data for key in row["slots"]})
    system = SLOTS_SYSTEM.format(", ".join(keys))
    data = [with_system(system, row["text"], row["slots"]) for row in data]
    test = [with_system(system, row["text"], row["slots"]) for row in test]
    return Task(data, test, {"reward": "f1"}, token_limit=64, has_answers=True)


def constraint(sources):
    """Write a sentence that meets a constraint. There are many right replies, and no answers."""
    data, test = generate(generated.sentence_row, training_rows=160, test_rows=60)
    scoring = {"reward": f"{REWARDS}:short_sentence"}
    return Task(data, test, scoring, metric="reward/satisfied", token_limit=24)


def rare_reward(sources):
    """Name the next word of a list, for a reward of 0 or 1 that the model at first seldom gets."""
    data, test = generate(generated.next_word_row)
    return Task(data, test, {"reward": f"{REWARDS}:next_word"})


def reasoning(sources):
    """Calculate in several steps. Imitating the rows' bare answers teaches skipping the steps."""
    if sources.is_small:
        data, test = generate(generated.last_digit_row)
    else:
        data, test = generate(generated.sum_row, training_rows=400, test_rows=100)
    scoring = {"reward": f"{REWARDS}:last_number"}
    return Task(data, test, scoring, token_limit=48, has_answers=True)


def lookup(sources):
    """Call a search tool, and answer from its result, as in the example of that name."""
    folder = EXAMPLES / "lookup"
    # The real model has never seen a tool call. The stand-in has.
    warm_up = {}
    if not sources.is_small:
        warm_up = {"data": folder / "warm-up.jsonl", "steps": 4, "prompts_per_step": 4, "lr": 1e-4}
    data = read_rows(folder / "train.jsonl")
    test = read_rows(folder / "test.jsonl")
    return Task(data, test, {"task": f"{folder}/task.py:play"}, token_limit=32, warm_up=warm_up)


def game(sources):
    """Play against earlier versions of oneself. The test's rival is the starting model."""
    rows = [{"seed": seed} for seed in range(1000 + TEST_ROWS)]
    scoring = {
        "task": f"{STONES}:play",
        "policies": {"player": {}, "rival": {"past_of": "player"}},
    }
    return Task(rows[TEST_ROWS:], rows[:TEST_ROWS], scoring)


TASKS = {
    "orders": orders,
    "orders_hidden": orders_hidden,
    "labels": labels,
    "skewed_labels": skewed_labels,
    "slots": slots,
    "constraint": constraint,
    "rare_reward": rare_reward,
    "reasoning": reasoning,
    "lookup": lookup,
    "game": game,
}
REPORTING_TASKS = tuple(name for name in TASKS if name not in TUNING_TASKS)
