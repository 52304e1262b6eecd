import itertools
import json
from pathlib import Path

import datasets
import numpy
import pandas
import psutil
import pyarrow
import pyarrow.parquet
import pytest

from treadle import UserError, check
from treadle.tasks.data import limits, load
from treadle.tasks.data.layouts import to_demonstrations, to_examples
from treadle.tasks.data.load import load_rows
from treadle.tasks.settings import DataSettings

ROWS = [
    {"prompt": 'Agent, "Bond"; which?', "answer": "007"},
    {"prompt": "Two\nlines é", "answer": "1.10"},
    {"prompt": "Sodium", "answer": "NA"},
]
BODY = '"Agent, ""Bond""; which?"|007\n"Two\nlines é"|1.10\nSodium|NA\n'
CSV = "prompt,answer\n" + BODY.replace("|", ",")
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def rows(data, **settings):
    return [row for _, row in load_rows(data, DataSettings(**settings))]


def examples(data, **settings):
    found = to_examples(load_rows(data, DataSettings(**settings)), DataSettings(**settings))
    return [(example.prompt, example.answer) for example in found]


def file(name, text, encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    return name


SAVED_FORMS = {
    "clean.csv": CSV,
    "CAPITALS.CSV": CSV.replace("prompt,answer", " Prompt ,ANSWER"),
    "semicolons.csv": "prompt;answer\n" + BODY.replace("|", ";"),
    "declared.csv": "sep=;\nprompt;answer\n" + BODY.replace("|", ";"),
    "tabs.tsv": "prompt\tanswer\n" + BODY.replace("|", "\t"),
    "tabs.csv": "prompt\tanswer\n" + BODY.replace("|", "\t"),
    "spaced.csv": "prompt, answer\n" + BODY.replace("|", ", "),
    "windows.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "title.csv": "My questions\n\n" + CSV,
    "wide-title.csv": "Exported, by me\nQuestions,\n,\n" + CSV,
    "blank-rows.csv": "\n" + CSV.replace("007\n", "007\n\n,\n") + "  \n",
    "empty-column.csv": "prompt,answer,\n" + BODY.replace("|", ",").replace("7\n", "7,\n"),
    "clean.jsonl": JSONL,
    "windows.JSONL": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "capitals.jsonl": JSONL.replace('"prompt"', '"Prompt "'),
    "lines.json": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "list.jsonl": json.dumps(ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 2, "tags": ["a"], "data": ROWS}),
    "wrapped-twice.json": json.dumps({"result": {"items": ROWS}}),
}


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_files_as_people_save_them_give_the_same_rows(name):
    assert rows(file(name, SAVED_FORMS[name])) == ROWS


def test_parquet_folders_and_python_objects_give_the_same_rows():
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "rows.parquet")
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.save_to_disk("saved")
    parts = [
        file("parts/1.json", json.dumps(ROWS[:1])),
        file("parts/2.jsonl", json.dumps(ROWS[1:])),
    ]
    for data in (
        "rows.parquet",
        Path("rows.parquet"),
        "saved",
        "parts",
        parts,
        ROWS,
        iter(ROWS),
        dataset,
    ):
        assert rows(data) == ROWS
    assert rows(dataset.to_pandas()) == ROWS


def test_a_hub_id_names_its_configuration_and_split(monkeypatch):
    asked = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *args, split: asked.append((*args, split)) or ROWS
    )
    assert rows("owner/name") == rows("owner/name:main@test[:3]") == ROWS
    assert asked == [("owner/name", None, "train"), ("owner/name", "main", "test[:3]")]


def test_another_encoding_is_named_not_guessed():
    with pytest.raises(UserError, match="--encoding"):
        rows(file("excel.csv", CSV, "cp1252"))
    assert rows("excel.csv", encoding="cp1252") == ROWS
    with pytest.raises(UserError, match=r"is not utf-8 text.*--encoding"):
        rows(file("wide.csv", "\ufeff" + CSV, "utf-16-le"))
    assert rows("wide.csv", encoding="utf-16") == rows("wide.csv", encoding="utf-16-le") == ROWS


def test_what_pandas_reads_and_writes_means_what_it_was_given():
    chat = [{"role": "system", "content": 'It\'s "late"'}, {"role": "user", "content": "q"}]
    table = pandas.DataFrame({"prompt": [chat, chat], "answer": ["a", float("nan")]})
    table.to_parquet("rows.parquet")
    dumped = file("rows.json", json.dumps(table.to_dict("records")))
    for data in (table, pandas.read_parquet("rows.parquet"), dumped):
        assert examples(data) == [(chat, "a"), (chat, None)]
    reply = {"role": "assistant", "content": "a"}
    table.assign(completion=[[reply]] * 2, tools=[[{"name": "add"}], []]).to_csv(
        "rows.csv", index=False
    )
    assert [prompt for prompt, _ in examples("rows.csv")] == [chat, chat]
    shown = to_demonstrations(load_rows("rows.csv", DataSettings()), DataSettings())
    assert [(example.prompt, len(example.tools)) for example in shown] == [
        ([*chat, reply], 1),
        ([*chat, reply], 0),
    ]
    pandas.read_parquet("rows.parquet").to_csv("arrays.csv")  # which lack their commas
    with pytest.raises(
        UserError, match="line 2: 'prompt' holds a list of messages that is not valid JSON"
    ):
        examples("arrays.csv")
    for text in (f"{json.dumps(chat)} is what?", '[{"name": "Ann", "role": "cook"}]'):
        assert examples([text]) == [(text, None)]
    (example,) = to_demonstrations(
        load_rows([{"prompt": "q", "answer": json.dumps(chat)}], DataSettings()), DataSettings()
    )
    assert example.prompt[1:] == [{"role": "assistant", "content": json.dumps(chat)}]
    ((_, row),) = load_rows(
        pandas.DataFrame({"prompt": ["q"], "grid": [numpy.eye(2)]}), DataSettings()
    )
    assert row["grid"].shape == (2, 2)
    assert examples(pandas.DataFrame({"prompt": ["q"], "answer": [numpy.arange(2)]})) == [
        ("q", [0, 1])
    ]


def test_an_array_in_the_image_column_may_be_meant_for_the_reward():
    data = [{"prompt": "a", "image": numpy.zeros((2, 2))}]
    assert check(data=data, reward=lambda completion, image: 1.0, inline=True)["rows"] == {
        "train": 1
    }


def test_awkward_tables():
    assert rows(file("one.csv", "prompt\nRed, or blue?\n")) == [{"prompt": "Red, or blue?"}]
    assert rows(file("raw.tsv", 'prompt\tanswer\n"Hi" he said\t5"\n')) == [
        {"prompt": '"Hi" he said', "answer": '5"'}
    ]
    labelled = rows(file("kinds.csv", "text,kind\nhi,greeting\nwhy,question\n"))
    assert [row["kind"] for row in labelled] == ["greeting", "question"]
    (row,) = rows(file("names.csv", "Report\nMy Text;Max Score\na;1,5\n"))
    assert row == {"my_text": "a", "max_score": "1.5"}
    assert row["Max Score"] == row.get("MAX_SCORE") == "1.5"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": "x"\n' + JSONL, "a.jsonl, line 5: not valid JSON"),
        ("a.jsonl", JSONL + "7\n", "line 4: a row must be an object"),
        ("a.jsonl", JSONL + '{"answer": "x"}', "line 4 has no column 'prompt'"),
        ("a.jsonl", JSONL + '{"prompt": " "}', "line 4: 'prompt' is empty"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "'prompt' stands twice"),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "half of a Unicode character"),
        ("a.jsonl", '{"prompt": [{"from": "human"}]}', "must be text or a list of messages"),
        ("a.jsonl", '{"promt": "x"}', "Did you mean 'promt'.*--prompt-column"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), r"several lists \(train, test\)"),
        pytest.param("a.json", "[" * 100_000, "line 1", id="deep"),
        (
            "a.csv",
            "prompt,answer\na,b\nc, d,e\n",
            "line 3: the header on line 1 has 2 cells, but 'c, d,e' has 3",
        ),
        ("a.csv", "prompt,answer\na,b\nSee page 1\n", "line 3: .* 'See page 1' has 1"),
        ("a.csv", 'prompt,answer\n"a,b\nc,d\n', "line 2: .*must end with one"),
        ("a.csv", "prompt,answer,Answer\na,b,c\n", "two columns are called 'answer'"),
        ("a.csv", "What?,That\nWho?,You\n", "needs a header line"),
        ("a.csv", "prompt,answer\n", "has no rows"),
        ("a.tsv", 'prompt\tanswer\n"a\t1\nb\t5"\n', "line 3 is a row of its own, or part"),
        ("a.csv", "", "has no rows"),
        ("a.xls", "", "Treadle reads"),
        ("a.xlsx", "", "not a readable Excel workbook"),
        ("a.parquet", "text", "not a readable Parquet file"),
    ],
)
def test_bad_files_name_the_place_and_the_cause(name, text, message):
    with pytest.raises(UserError, match=message):
        examples(file(name, text))


@pytest.mark.parametrize("name", ["test.jsonl", "Test.JSONL", "sums-val2.jsonl"])
def test_a_folder_that_mixes_splits_is_refused(name):
    file("data/train.jsonl", JSONL)
    file("data/latest.jsonl", JSONL)
    assert rows("data") == ROWS * 2
    file(f"data/{name}", JSONL)
    with pytest.raises(UserError, match="mixes held-out data"):
        rows("data")


def test_an_endless_iterator_is_refused(monkeypatch):
    monkeypatch.setattr(load, "MAX_ITERATOR_ROWS", 10)
    with pytest.raises(UserError, match="more than 10 rows"):
        rows(itertools.repeat("prompt"))


def test_common_layouts():
    user, reply = {"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}
    assert examples([{"question": "q", "answer": "a"}]) == [("q", "a")]
    assert examples([{"prompt": [user | {"role": "User "}]}]) == [([user], None)]
    assert examples([{"Chat": [user, reply]}], prompt_column="Chat") == [([user], "a")]
    assert rows(file("one.jsonl", '{"text": "x", "tests": ["a"]}')) == [
        {"text": "x", "tests": ["a"]}
    ]
    with pytest.raises(UserError, match=r"no file or folder b\.jsnol"):
        rows(["one.jsonl", "b.jsnol"])
    assert examples(["q"]) == [("q", None)]
    assert examples([{"messages": [user, reply]}]) == [([user], "a")]
    assert examples([{"prompt": json.dumps([user]), "target": "a"}]) == [([user], "a")]
    assert examples(
        [{"In": "q", "Out": {"x": "a"}}], prompt_column="in", answer_column="out.x"
    ) == [("q", "a")]
    verl = {
        "prompt": [user],
        "data_source": "s",
        "reward_model": {"style": "rule", "ground_truth": "a"},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([verl]), "verl.parquet")
    assert examples("verl.parquet") == [([user], "a")]


def test_input_past_a_limit_is_refused_by_its_place(monkeypatch):
    def nested(depth):
        return (
            '{"prompt": "a"}\n{"prompt": "b", "more": '
            + "[" * (depth - 1)
            + "]" * (depth - 1)
            + "}"
        )

    Path("rows.jsonl").write_text(nested(limits.DEEPEST_ROW))
    assert len(rows("rows.jsonl")) == 2
    for depth in (limits.DEEPEST_ROW + 1, 10**5):
        Path("rows.jsonl").write_text(nested(depth))
        with pytest.raises(UserError, match="line 2 is nested"):
            rows("rows.jsonl")
    endless = []
    endless.extend([endless, endless])
    with pytest.raises(UserError, match="row 1 is nested"):
        rows([{"prompt": "a", "more": endless}])
    monkeypatch.setattr(limits, "LARGEST_ROW", 100)
    with pytest.raises(UserError, match="row 2 is over the limit"):
        rows([{"prompt": "a" * 90}, {"prompt": "a", "images": [b"x" * 50, {"bytes": b"y" * 50}]}])


def test_a_file_that_cannot_fit_in_memory_is_refused_unread(monkeypatch):
    with Path("huge.csv").open("wb") as file:
        file.truncate(psutil.virtual_memory().total)  # a hole, which takes no disk
    with pytest.raises(UserError, match="Rows are kept in memory"):
        rows("huge.csv")
    pyarrow.parquet.write_table(
        pyarrow.table({"prompt": ["a" * 10**6]}), "packed.parquet", compression="zstd"
    )
    monkeypatch.setattr(limits, "MEMORY_SHARE", 10**5 / psutil.virtual_memory().total)
    with pytest.raises(UserError, match="Rows are kept in memory"):
        rows("packed.parquet")
