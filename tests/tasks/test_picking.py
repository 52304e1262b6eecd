"""From the rows of a table to settings, without a model."""

import csv
import json
import re
import shlex
from pathlib import Path

import pytest

from treadle.errors import UserError
from treadle.tasks.data.layouts import to_demonstrations, to_examples
from treadle.tasks.data.load import load_rows
from treadle.tasks.functions import load_function
from treadle.tasks.picking.columns import sample_of
from treadle.tasks.picking.picks import pick_settings
from treadle.tasks.settings import MixedTask

NUMBERS = range(30)
THINGS = [f"{first}{second}ware" for first in "bcdfg" for second in "aeiouy"]
TEXTS = [f"{thing} that I bought came without its lid" for thing in THINGS]
TEXTS = [f"{text} and {thing}" for text, thing in zip(TEXTS, THINGS[::-1], strict=True)]
NOTES = [f"{thing} was sent again by the night shift, {thing}" for thing in THINGS]
LABELS = ["billing", "delivery", "refund"] * 10
IDS = [1000 + 7 * number for number in NUMBERS]
DATES = [f"2031-05-{number % 3 + 1:02}" for number in NUMBERS]
PROBLEMS = [
    f"{thing} has {n + 40} pens, loses {n + 37 - n % 3}: {thing}?" for n, thing in enumerate(THINGS)
]
RESULTS = [3 + number % 3 for number in NUMBERS]

MEANINGS = ["Trouble with a bill", "Trouble with a parcel", "Wants the money back"] * 10
SIDES = ["north", "south"] * 15
BITS = [0, 1] * 15
MEASURES = [0.5 + number / 8 for number in NUMBERS]
LETTERS = list("ABCD" * 8)[:30]
TAGS = ["late", "late, broken", "broken, late", "lost, late", "broken, lost"] * 6
# These share no word with the texts.
WORDS = [thing.replace("ware", "ling") for thing in THINGS]


def rows_of(**columns):
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def csv_of(**columns):
    with Path("table.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(rows_of(**columns))
    return "table.csv"


def picks_for(data, imitates=False, **given):
    return pick_settings(MixedTask(data=data, **given), imitates=imitates)


def examples_of(data, read=to_examples, **given):
    settings = MixedTask(data=data, **given)
    return list(read(load_rows(data, settings), settings))


@pytest.mark.parametrize("write", [csv_of, rows_of])
@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        ("text", "label"),
        ("review", "sentiment"),
        ("utterance", "intent"),
        ("body", "category"),
        ("input", "output"),
        ("query", "intent"),
        ("anliegen", "abteilung"),
    ],
)
def test_the_columns_are_found_beside_ids_and_dates(write, prompt, answer):
    others = {"id": NUMBERS, "ref": IDS, "day": DATES, "user_id": RESULTS}
    picks = picks_for(write(**{answer: LABELS}, **others, **{prompt: TEXTS}))
    assert picks.values["prompt_column"] == prompt
    assert picks.values["answer_column"] == answer
    assert picks.values["reward"] == ["exact"]
    assert picks.instruction.endswith(": billing, delivery, refund")
    assert picks.unused_columns == list(others)


@pytest.mark.parametrize(
    ("columns", "flags"),
    [
        (
            {"body": TEXTS, "category": LABELS, "priority": RESULTS},
            ["--answer-column category", "--answer-column priority"],
        ),
        ({"text": TEXTS, "id": NUMBERS}, ["--answer-column id"]),
        ({"text": TEXTS, "ref": IDS}, ["--answer-column ref"]),
        (
            {"english": TEXTS, "french": NOTES},
            ["--answer-column english", "--answer-column french"],
        ),
        (
            {"body": TEXTS, "notes": NOTES, "label": LABELS},
            [
                "--prompt-column body",
                "--prompt-column notes",
                r"--prompt-template 'Body: {body}\nNotes: {notes}'",
            ],
        ),
        (
            {"context": TEXTS, "question": NOTES, "answer": THINGS},
            [
                "--prompt-column context",
                "--prompt-column question",
                r"--prompt-template 'Context: {context}\nQuestion: {question}'",
            ],
        ),
        (
            {"text": TEXTS, "code": [f"A{number % 25}" for number in NUMBERS], "hospital": SIDES},
            ["--answer-column hospital", "--answer-column code"],
        ),
        (
            {"text": TEXTS, "due_date": DATES, "office": SIDES},
            ["--answer-column office", "--answer-column due_date"],
        ),
        (
            {"tweet": TEXTS, "target": SIDES, "stance": LABELS},
            ["--answer-column target", "--answer-column stance"],
        ),
        (
            {"question": TEXTS, "answer": [[thing, "it"] for thing in THINGS]},
            ["--reward f1", "--reward json"],
        ),
    ],
)
def test_a_real_choice_is_asked_and_each_offered_flag_settles_it(columns, flags):
    data = csv_of(**columns)
    with pytest.raises(UserError, match="not clear") as error:
        picks_for(data)
    assert re.findall(r"^  (--.*?)  \(", str(error.value), re.MULTILINE) == flags
    for flag in flags:
        name, value = shlex.split(flag)
        given = {name[2:].replace("-", "_"): value}
        picks = picks_for(data, **given)
        assert not given.keys() & picks.values.keys()
        assert len(examples_of(data, **given, **picks.values)) == 30


@pytest.mark.parametrize(
    ("columns", "reward"),
    [
        ({"text": TEXTS, "label": RESULTS}, ["exact"]),
        ({"text": PROBLEMS, "stars": [float(result) for result in RESULTS]}, ["exact"]),
        ({"text": TEXTS, "is_spam": [True, False] * 15}, ["exact"]),
        ({"text": TEXTS, "product": THINGS}, ["f1"]),
        ({"article": TEXTS, "summary": NOTES}, ["f1"]),
        ({"text": TEXTS, "slots": [{"item": thing} for thing in THINGS]}, ["json", "f1"]),
        ({"text": TEXTS, "tags": [[label, "new"] for label in LABELS]}, ["json", "f1"]),
        ({"question": PROBLEMS, "answer": RESULTS}, ["math"]),
        ({"input": PROBLEMS, "output": RESULTS}, ["math"]),
        ({"prompt": PROBLEMS, "label": RESULTS}, ["math"]),
        ({"question": TEXTS, "label": RESULTS}, ["exact"]),
        ({"question": TEXTS, "target": BITS}, ["exact"]),
        ({"question": TEXTS, "answer": RESULTS}, ["exact"]),
        ({"prompt": PROBLEMS, "toxic": BITS}, ["exact"]),
        ({"question": PROBLEMS, "answer": [float(bit) for bit in BITS]}, ["exact"]),
        ({"question": PROBLEMS, "answer": [-1, 1] * 15}, ["exact"]),
        ({"question": PROBLEMS, "answer": MEASURES}, ["math"]),
        ({"text": TEXTS, "label": [*LABELS[1:], "unsure, " * 12]}, ["exact"]),
        ({"text": TEXTS, "label": LABELS, "test": BITS}, ["exact"]),
        ({"question": [f"{text}: A, B, C or D?" for text in TEXTS], "answer": LETTERS}, ["exact"]),
        ({"question": PROBLEMS, "answer": ["yes", "no"] * 15, "reasoning": NOTES}, ["exact"]),
        ({"question": PROBLEMS, "answer": RESULTS, "rationale": NOTES}, ["math"]),
        ({"text": [f"{text} on day 90" for text in TEXTS], "target": RESULTS}, ["exact"]),
        ({"question": TEXTS, "answer": [f"So 1 + 1 = 2.\n#### {n}" for n in NUMBERS]}, ["math"]),
    ],
)
@pytest.mark.parametrize("write", [csv_of, rows_of])
def test_the_reward_suits_the_answers_and_gives_them_full_marks(write, columns, reward):
    data = write(**columns)
    values = picks_for(data).values
    assert values["reward"] == reward
    functions = [load_function(name, "reward") for name in reward]
    for example in examples_of(data, **values)[:3]:
        assert {score(example.reference_text(), example.reference) for score in functions} == {1}
        assert {score("no idea", example.reference) for score in functions} == {0}


@pytest.mark.parametrize(
    ("columns", "answer"),
    [
        ({"label": LABELS, "label_description": MEANINGS}, "label"),
        ({"label": LABELS, "label_description": NOTES}, "label"),
        ({"label": LABELS, "description": MEANINGS}, "label"),
        ({"category": LABELS, "category_title": MEANINGS}, "category"),
        ({"answer": LABELS, "answer_text": MEANINGS}, "answer"),
        ({"answer": LABELS, "rationale": NOTES}, "answer"),
        ({"label": RESULTS, "label_text": LABELS}, "label_text"),
        ({"intent_id": RESULTS, "intent": LABELS}, "intent"),
        ({"label_id": RESULTS, "source": SIDES}, "label_id"),
        ({"category_id": RESULTS, "lang": SIDES}, "category_id"),
        ({"ResponseId": NUMBERS, "sentiment": LABELS}, "sentiment"),
    ],
)
def test_the_labels_are_found_and_nothing_that_gives_them_away_is_shown(columns, answer):
    data = csv_of(text=TEXTS, **columns)
    picks = picks_for(data)
    assert picks.values["answer_column"] == answer
    assert picks.values["reward"] == ["exact"]
    assert "one of these" in picks.instruction
    assert examples_of(data, **picks.values)[0].prompt == TEXTS[0]


@pytest.mark.parametrize("prompt", ["source_text", "input_text"])
def test_a_target_text_is_the_answer(prompt):
    values = picks_for(csv_of(**{prompt: TEXTS}, target_text=NOTES, language=SIDES)).values
    assert (values["prompt_column"], values["answer_column"]) == (prompt, "target_text")


@pytest.mark.parametrize(
    ("columns", "flag"),
    [
        (
            {"text": TEXTS, "subject": [f"form {n % 6}" for n in NUMBERS], "label": LABELS},
            "--prompt-column subject",
        ),
        ({"sentence": TEXTS, "aspect": THINGS, "polarity": SIDES}, "{aspect}"),
        ({"question": TEXTS, "A": WORDS, "B": WORDS[::-1], "answer": LETTERS}, "B: {b}"),
        ({"question": TEXTS, "choices": [["1", "2"]] * 30, "answer": BITS}, "{choices}"),
        ({"prompt": TEXTS, "response": NOTES, "label": SIDES}, "{response}"),
        ({"question": TEXTS, "sql": NOTES, "topic": LABELS}, "--answer-column sql"),
        ({"article": TEXTS, "headline": NOTES, "source": SIDES}, "--answer-column headline"),
        ({"question": TEXTS, "capital": WORDS, "category": LABELS}, "--answer-column capital"),
        ({"input": TEXTS, "expected": IDS, "category": LABELS}, "--answer-column expected"),
        ({"text": TEXTS, "selected_text": THINGS, "sentiment": SIDES}, "{selected_text}"),
        ({"text": TEXTS, "annotator_comment": NOTES, "label": SIDES}, "{annotator_comment}"),
        ({"query": TEXTS, "title": WORDS, "label": SIDES}, "{title}"),
        ({"title": TEXTS, "steps_to_reproduce": NOTES, "severity": SIDES}, "{steps_to_reproduce}"),
        ({"question": TEXTS, "A": SIDES, "B": LABELS, "answer": LETTERS}, "B: {b}"),
        ({"sentence1": TEXTS, "sentence2": NOTES, "score": MEASURES}, "--reward exact"),
    ],
)
def test_a_column_in_doubt_is_neither_used_nor_dropped_without_asking(columns, flag):
    with pytest.raises(UserError, match=re.escape(flag)):
        picks_for(csv_of(**columns))


def test_the_answers_of_squad_are_their_texts():
    answers = [{"text": [thing], "answer_start": [0]} for thing in THINGS]
    data = rows_of(title=LABELS, context=TEXTS, question=NOTES, answers=answers)
    values = picks_for(data, prompt_template="{context} {question}", reward=["f1"]).values
    assert values["answer_column"] == "answers.text"


def test_the_instruction_lists_every_label_of_a_table_that_is_sampled(monkeypatch):
    monkeypatch.setattr("treadle.tasks.picking.columns.SAMPLE_ROWS", 100)
    assert {number % 2 for number in sample_of(range(200))} == {0, 1}
    assert sample_of(range(200)) == sample_of(range(200))
    texts = [f"{thing} {other}" for thing in THINGS for other in THINGS][:200]
    targets = ["yes", "no"] * 99 + ["yes", "maybe"]
    assert picks_for(rows_of(text=texts, target=targets)).instruction.endswith(": maybe, no, yes")


@pytest.mark.parametrize(
    ("column", "mark"), [("tags", ", "), ("labels", "|"), ("label", "; "), ("genres", ", ")]
)
def test_several_labels_in_a_cell_may_come_in_any_order(column, mark):
    cells = [tags.replace(", ", mark) for tags in TAGS]
    picks = picks_for(csv_of(text=TEXTS, **{column: cells}))
    assert picks.values["reward"] == ["f1"]
    assert picks.instruction.endswith(f'separated by "{mark}", from these: broken, late, lost')
    assert picks.warnings == []
    assert load_function("f1", "reward")(cells[1], cells[2]) == 1


def test_a_comma_within_a_label_makes_no_tags_and_unspaced_numbers_get_a_warning():
    labels = ["food, drink", "home, garden", "toys"] * 10
    assert picks_for(csv_of(text=TEXTS, category=labels)).values["reward"] == ["exact"]
    (warning,) = picks_for(rows_of(text=TEXTS, labels=["3,7", "7", "3"] * 10)).warnings
    assert "order counts" in warning


def test_untidy_labels_are_taught_in_one_spelling_and_empty_rows_are_left_out():
    labels = [" Billing ", "\uff24ELIVERY.", "", "  ", *LABELS[4:]]
    data = csv_of(text=[*TEXTS[:-1], " "], label=labels)
    values = picks_for(data).values
    assert values["labels"] == ["billing", "delivery", "refund"]
    taught = [
        example.prompt[-1]["content"] for example in examples_of(data, to_demonstrations, **values)
    ]
    assert taught == ["billing", "delivery", *LABELS[4:-1]]
    (notice,) = load_rows(data, MixedTask(**values)).notices
    assert notice.startswith("3 of 30 rows are left out")
    assert "line 4" in notice


def test_a_word_among_numeric_labels_gets_a_warning():
    assert picks_for(csv_of(text=TEXTS, stars=RESULTS)).warnings == []
    (warning,) = picks_for(csv_of(text=TEXTS, stars=["n/a", *RESULTS[1:]])).warnings
    assert "'n/a'" in warning


def test_many_labels_and_free_answers_stay_out_of_the_instruction():
    texts = [f"{thing} {other}" for thing in THINGS for other in THINGS]
    many = picks_for(rows_of(text=texts, label=[f"class{n % 300}" for n in range(900)]))
    assert many.values["reward"] == ["exact"]
    assert len(many.values["labels"]) == 300
    assert "class" not in many.instruction
    # Copies of a row do not make its answer a label.
    for column in ("label", "output"):
        free = picks_for(rows_of(text=NOTES, **{column: THINGS[::-1]}) * 5)
        assert free.values["reward"] == ["f1"]
        assert "ware" not in free.instruction


@pytest.mark.parametrize(
    ("columns", "given"),
    [
        ({"prompt": TEXTS}, {}),
        ({"instruction": TEXTS}, {}),
        ({"messages": [[{"role": "user", "content": text}] for text in TEXTS]}, {}),
        ({"input": [f"Say which team gets this. {text}" for text in TEXTS]}, {}),
        ({"text": TEXTS, "system": ["Name the team."] * 30}, {}),
        ({"text": TEXTS}, {"prompt_template": "Which team gets this? {text}"}),
        ({"text": TEXTS}, {"reward": ["mine.py:score"]}),
    ],
)
def test_prompts_and_chats_get_no_instruction(columns, given):
    data = rows_of(**columns, label=LABELS)
    picks = picks_for(data, **given)
    assert picks.instruction == ""
    assert examples_of(data, **given, **picks.values)[0].answer == "billing"


def test_several_inputs_are_joined_and_their_braces_stay_text():
    data = csv_of(Subject=["{body}", "", *THINGS[2:]], **{"Ticket Body": TEXTS}, category=LABELS)
    examples = examples_of(data, **picks_for(data).values)
    assert examples[0].prompt == f"Subject: {{body}}\nTicket body: {TEXTS[0]}"
    assert examples[1].prompt == f"Subject: \nTicket body: {TEXTS[1]}"
    (first, *_) = examples_of(
        data, to_demonstrations, prompt_template="{{{Ticket Body}}}", answer_column="category"
    )
    assert [message["content"] for message in first.prompt] == [f"{{{TEXTS[0]}}}", "billing"]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{txet}", "no column 'txet'.*Did you mean 'text'"),
        ("{text.__class__}", "no column 'text.__class__'"),
        ("{text!r}", "no column 'text!r'"),
        ("{text[0]}", r"no column 'text\[0\]'"),
        ("a { {text}", "stray { at character 3"),
        ("{text} }", "stray } at character 8"),
        ("{}", "stray {}"),
        ("text", "names no column"),
    ],
)
def test_a_template_takes_only_names_of_columns(template, message):
    with pytest.raises((UserError, ValueError), match=message):
        examples_of(rows_of(text=TEXTS, label=LABELS), prompt_template=template)


def test_a_template_that_shows_the_answer_and_a_file_without_a_header_are_refused():
    with pytest.raises(UserError, match="holds the answer"):
        picks_for(rows_of(text=TEXTS, label=LABELS), prompt_template="{text} {label}")
    Path("bare.csv").write_text(
        "".join(f"{row}\n" for row in map(",".join, zip(TEXTS, LABELS, strict=True)))
    )
    with pytest.raises(UserError, match="begin with a row of data"):
        picks_for("bare.csv")


@pytest.mark.parametrize("given", [{}, {"prompt_column": "text"}])
def test_a_saved_template_is_used_for_a_column_of_another_name(given):
    saved = {"prompt_template": "Review: {review}", "answer_column": "stars", "reward": ["f1"]}
    data = rows_of(text=TEXTS, label=LABELS)
    values = pick_settings(MixedTask(data=data, **given), is_held_out=True, saved=saved).values
    first = examples_of(data, **given | values)[0]
    assert (first.prompt, first.answer) == (f"Review: {TEXTS[0]}", "billing")
    assert values["reward"] == ["f1"]


def test_supervised_learning_keeps_its_own_layouts():
    rendered = [f"<|im_start|>user\n{text}<|im_end|>" for text in TEXTS]
    chats = [
        json.dumps([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
    ] * 30
    assert picks_for(rows_of(text=rendered, topic=LABELS), imitates=True).values == {}
    assert picks_for(csv_of(messages=chats, topic=LABELS), imitates=True).values == {}
    with_notes = picks_for(rows_of(text=TEXTS, notes=NOTES, label=LABELS), imitates=True)
    assert with_notes.values["prompt_column"] == "text"


def test_slips_are_named_even_if_there_are_as_many_of_them_as_real_labels():
    labels = ["billing", "delivery"] * 30 + ["biling", "n/a", "?"]
    texts = [f"{TEXTS[index % 30]}, {index}" for index in range(len(labels))]
    (warning,) = picks_for(csv_of(text=texts, label=labels)).warnings
    assert "'biling'" in warning


def test_a_job_number_and_a_day_of_reporting_are_not_offered_as_the_answer():
    numbers = [f"WO-{number}" for number in [*IDS[:-1], IDS[0]]]
    table = csv_of(job_no=numbers, reported_on=DATES[::-1], complaint=TEXTS, trade=SIDES)
    assert picks_for(table).values["answer_column"] == "trade"


def test_a_table_loses_its_empty_rows_also_with_the_users_own_reward():
    table = csv_of(complaint=["", *TEXTS[1:]], label=LABELS)
    values = picks_for(table, reward=[lambda completion, answer: 0]).values
    assert len(examples_of(table, **values)) == 29
