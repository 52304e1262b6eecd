"""Spreadsheets, folders and Parquet files, as they reach a language model."""

import bz2
import datetime
import gzip
import json
import lzma
import random
import tracemalloc
import zipfile
from pathlib import Path

import datasets
import openpyxl
import pandas
import psutil
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from treadle import UserError
from treadle.tasks.data import limits
from treadle.tasks.data.load import load_rows
from treadle.tasks.settings import DataSettings

SUMS = "prompt,answer\nTwo twos?,4\nThree threes?,9\nSix and one?,7\n"


def loaded(data, **options):
    return load_rows(data, DataSettings(), **options)


def column(data, name="answer", **options):
    return [row[name] for _, row in loaded(data, **options)]


def file(text, name="rows.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return name


def workbook(name="rows.xlsx", formats=None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell, number_format in (formats or {}).items():
            sheet[cell].number_format = number_format
    book.save(name)
    return name


def with_replaced_xml(name, old, new):
    with zipfile.ZipFile(name) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    assert any(old in content for content in members.values())
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for member, content in members.items():
            archive.writestr(member, content.replace(old, new))


def test_a_workbooks_cells_are_the_text_that_it_shows():
    values = [
        4,
        4.0,
        0.1 + 0.2,
        1e-7,
        "007",
        501,
        0.15,
        True,
        datetime.date(2031, 5, 6),
        "two\r\nlines",
        None,
    ]
    rows = [
        ["My quiz"],
        [],
        [None, "Prompt", "Answer"],
        *([None, "Well?", value] for value in values),
    ]
    name = workbook(Quiz=rows, formats={"C9": "00000", "C10": "0%"})
    assert column(name) == [
        "4",
        "4",
        "0.3",
        "0.0000001",
        "007",
        "00501",
        "15%",
        "TRUE",
        "2031-05-06",
        "two\nlines",
        "",
    ]
    assert loaded(name)[0] == ("rows.xlsx, sheet 'Quiz', row 4", {"prompt": "Well?", "answer": "4"})


def test_a_cell_that_is_merged_over_rows_counts_for_each():
    rows = [
        ["Quiz"],
        ["system", "prompt", "answer"],
        ["Be brief", "a", 1],
        [None, "b"],
        [],
        [None, "c", 3],
    ]
    book = openpyxl.load_workbook(workbook(Quiz=rows))
    for cells in ("A1:C1", "A3:A5", "C3:C4"):
        book.active.merge_cells(cells)
    book.save("rows.xlsx")
    assert column("rows.xlsx", "system") == ["Be brief", "Be brief", ""]
    assert column("rows.xlsx") == ["1", "1", "3"]


def test_each_sheet_has_its_own_merged_cells():
    rows = [["prompt", "answer"], ["a", 1], ["b"]]
    book = openpyxl.load_workbook(workbook(May=rows, June=rows))
    book["June"].merge_cells("B2:B3")
    book.save("rows.xlsx")
    assert column("rows.xlsx") == ["1", "", "1", "1"]


def test_every_sheet_is_read_or_named():
    header = ["prompt", "answer"]
    name = workbook(
        Notes=[["Made by Ann"]], May=[header, ["a", 1]], Empty=[], June=[header[::-1], [2, "b"]]
    )
    assert column(name) == ["1", "2"]
    assert "not read: 'Notes'" in loaded(name).notices[-1]
    with pytest.raises(UserError, match="mixes held-out data"):
        loaded(workbook(train=[header, ["a", 1]], test=[header, ["b", 2]]))


def test_a_formula_is_its_saved_value_and_is_refused_without_one():
    name = workbook(Quiz=[["prompt", "answer"], ["Six sevens?", "=6*7"]])
    with pytest.raises(
        UserError, match=r"row 2: 'answer' is '=6\*7', a formula whose value was not saved"
    ):
        loaded(name)
    with_replaced_xml(name, b"<f>6*7</f>", b"<f>6*7</f><v>42</v>")
    assert column(name) == ["42"]
    with pytest.raises(UserError, match="row 2: 'answer' is '#N/A', an error of the spreadsheet"):
        loaded(workbook(Quiz=[["prompt", "answer"], ["a", "#N/A"]]))


def test_a_workbook_that_unpacks_to_too_much_is_refused(monkeypatch):
    name = workbook(Quiz=[["prompt"], ["a"]])
    with_replaced_xml(name, b"<sheetData>", b" " * 10**6 + b"<sheetData>")
    monkeypatch.setattr(limits, "MEMORY_SHARE", 10**5 / psutil.virtual_memory().total)
    with pytest.raises(UserError, match="Rows are kept in memory"):
        loaded(name)


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (";", ["1,5", "-0,25", "3", "Paris"], ["1.5", "-0.25", "3", "Paris"]),
        (";", ["1.234,5", "2.000", "1,250"], ["1234.5", "2000", "1.250"]),
        (";", ["1\u202f234,5", "0171 234 567"], ["1234.5", "0171 234 567"]),
        (";", ["1.5", "1.250", "007"], ["1.5", "1.250", "007"]),
        (
            ";",
            ["12,5%", "1.234,50 €", "€3,5", "$1,250", "1.5%"],
            ["12.5%", "1234.50 €", "€3.5", "$1,250", "1.5%"],
        ),
        (";", ["1,2,3", "1,2"], ["1,2,3", "1,2"]),
        (",", ["0,05", "1,5"], ["0.05", "1.5"]),
        (",", ["1,000", "12"], ["1,000", "12"]),
        (",", ["1,3", "2,4"], ["1,3", "2,4"]),
    ],
)
def test_decimal_commas_become_points_and_other_commas_stay(delimiter, cells, expected):
    lines = [f"prompt{delimiter}answer", *(f'"1,5"{delimiter}"{cell}"' for cell in cells)]
    name = file("\n".join(lines))
    assert column(name) == expected
    assert set(column(name, "prompt")) == {"1,5"}


def test_a_workbooks_text_may_have_decimal_commas_too():
    name = workbook(Quiz=[["prompt", "answer"], ["a", "0,05"], ["b", 1.125], ["c", "1.234,5"]])
    assert column(name) == ["0.05", "1.125", "1234.5"]


def test_an_answer_that_may_be_a_thousand_times_larger_is_not_guessed():
    with pytest.raises(
        UserError, match="line 3: 'answer' is '1,250', which is a thousand times larger"
    ):
        loaded(file("prompt;answer\na;7\nb;1,250\n"))


@pytest.mark.parametrize(
    "footer",
    [
        "Total,20",
        "GRAND TOTAL:,20.0",
        "Summe,20",
        "合计,20",
        "Total (3 rows),20",
        "Total,3",
        "Total,3 rows",
        "Total,$20.00",
        "Total,",
        "Total: 20",
        ",20",
        "Average,6.67",
        "\n,\nSum,20\nMax,9\nMin,4",
    ],
)
def test_a_row_of_totals_is_left_out_and_named(footer):
    name = file(SUMS + footer)
    assert column(name) == ["4", "9", "7"]
    (notice,) = loaded(name).notices
    assert "rows.csv, line" in notice
    assert "left out" in notice


def test_totals_are_found_wherever_they_stand_and_in_every_format():
    subtotals = "prompt,answer\na,1\nb,2\nMay Total,3\nc,4\nd,5\nJune Total,9\nGrand Total,12\n"
    assert column(file(subtotals)) == ["1", "2", "4", "5"]
    assert column(file(SUMS.replace("answer\n", "answer\nTotal,20\n"))) == ["4", "9", "7"]
    assert column(file("id,prompt,answer\n1,a,x\n2,b,y\nTotal,,2\n")) == ["x", "y"]
    assert column(file("prompt;answer\na;1,5\nb;2,25\nGesamt;3,75\n")) == ["1.5", "2.25"]
    assert column(
        workbook(Quiz=[["prompt", "answer"], ["a", 1], ["b", 2], ["Total", "=SUM(B2:B3)"]])
    ) == ["1", "2"]
    assert column(file("prompt,answer,note\na,1,easy\nb,5,hard\nTotal,6,checked by Ann\n")) == [
        "1",
        "5",
    ]
    frame = pandas.read_csv(file(SUMS + "Total,20"))
    frame.to_parquet("rows.parquet")
    frame.to_json("rows.jsonl", orient="records", lines=True)
    for data in (frame, "rows.parquet", "rows.jsonl"):
        assert column(data) == [4, 9, 7]


@pytest.mark.parametrize(
    "text",
    [
        SUMS + "Total of 4 and 9 and 7?,20",
        SUMS + "Sum of 13+7,20",
        SUMS + "Total,5000",
        SUMS + "What is the opposite of partial?,Total",
        "prompt,answer\nHouse,Haus\nTotal,Gesamt\nSum,Summe",
        "id,prompt,answer\n1,House,Haus\n2,Dog,Hund\n3,Total,Ganz",
        "prompt,answer\nAwful,0\nBroken,0\nTotal rubbish,0\nGreat,1\nTotal joy,1",
        "prompt,answer\nPoor,1\nGreat,5\nDecent,3\nAverage,3",
        "prompt,answer\nAnn,20\nBob,31\nMax,31",
        "prompt,answer\n1,2\n2,3\n3,5",
    ],
)
def test_a_real_row_is_never_taken_for_totals(text):
    assert len(loaded(file(text))) == text.count("\n")


def test_graded_prompts_that_sound_like_totals_all_stay():
    draw = random.Random(0)
    prompts = [
        "Fine",
        "Not bad",
        "Total mess",
        "Total bargain",
        "Worth it in total",
        "Would buy again",
    ]
    for _ in range(15):
        rows = [*(f"Review {grade},{grade}" for grade in range(6))]
        rows += [f"{draw.choice(prompts)},{draw.randrange(6)}" for _ in range(6)]
        draw.shuffle(rows)
        assert len(loaded(file("\n".join(["prompt,answer", *rows])))) == 12


def test_each_file_of_a_folder_is_read_or_named():
    file("prompt,answer\na,1\n", "data/1.csv")
    workbook("data/2.XLSX", Sheet=[["prompt", "answer"], ["b", 2]])
    Path("data/3.jsonl.gz").write_bytes(gzip.compress(b'{"prompt": "c", "answer": "3"}'))
    workbook("data/1.xlsx", Sheet=[["prompt", "answer"], ["a", 1]])
    for name in ("old/0.csv", ".hidden.csv", "more.txt", "rest.zip", ".DS_Store", "~$2.XLSX"):
        file(SUMS, f"data/{name}")
    assert column("data") == ["1", "2", "3"]
    said = " ".join(loaded("data").notices)
    assert all(
        name in said for name in ("1.xlsx", "old/0.csv", ".hidden.csv", "more.txt", "rest.zip")
    )
    assert "DS_Store" not in said
    assert "~$" not in said
    file("", "data/4.ods")
    with pytest.raises(UserError, match=r"4\.ods: Treadle reads"):
        loaded("data")


def test_a_folder_of_folders_is_read_unless_one_is_held_out():
    file(SUMS, "data/2030/part.csv")
    file(SUMS, "data/2031/part.csv")
    assert len(loaded("data")) == 6
    file(SUMS, "data/test/part.csv")
    with pytest.raises(UserError, match="mixes held-out data"):
        loaded("data")


@pytest.mark.parametrize(
    ("suffix", "library"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstandard)]
)
def test_compressed_text_is_read_whole_or_refused(suffix, library):
    path = Path(f"rows.csv.{suffix}")
    path.write_bytes(library.compress(SUMS.encode()))
    assert column(path) == ["4", "9", "7"]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match="Cannot read"):
        loaded(path)


def test_a_run_of_the_first_release_keeps_its_rows():
    file("prompt;answer\na;1,5\nb;2\nTotal;3,5\n", "data/1.csv")
    workbook("data/2.xlsx", Sheet=[["prompt", "answer"], ["c", 7]])
    assert column("data") == ["1.5", "2", "7"]
    assert column("data", as_in_1_0=True) == ["1,5", "2", "3,5"]


def test_nulls_that_arrow_adds_are_removed_and_written_ones_stay():
    def row(arguments):
        call = {"function": {"name": "look", "arguments": arguments}}
        return {
            "messages": [
                {"role": "user", "content": "Go"},
                {"role": "assistant", "tool_calls": [call]},
            ]
        }

    rows = [row({"city": "Oslo", "days": [1, None]}), row({"filter": {"open": False}}), row({})]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, "rows.parquet")
    dataset = datasets.Dataset(table)
    dataset.save_to_disk("saved")
    for data in ("rows.parquet", "saved", table, dataset, dataset.to_iterable_dataset()):
        assert [row for _, row in loaded(data)] == rows
    assert [row for _, row in loaded(pandas.read_parquet("rows.parquet"))][1:] == rows[1:]
    written = [row({"city": None}), row({"city": "Oslo"})]
    for data in (written, file(json.dumps(written), "rows.json"), pandas.DataFrame(written)):
        assert [row for _, row in loaded(data)] == written


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl", "rows.parquet"])
def test_rows_are_not_kept_as_python_objects(name):
    frame = pandas.DataFrame(
        {"prompt": [f"Twice {number}?" for number in range(2000)], "answer": "x"}
    )
    frame.to_csv("rows.csv", index=False)
    frame.to_json("rows.jsonl", orient="records", lines=True)
    frame.to_parquet("rows.parquet")
    loaded(name)  # so that all is imported
    tracemalloc.start()
    rows = loaded(name)
    objects = len(tracemalloc.take_snapshot().traces)
    tracemalloc.stop()
    assert rows[-1].row == {"prompt": "Twice 1999?", "answer": "x"}
    assert objects < len(rows) / 2


def test_rows_that_were_read_do_not_change_with_their_files():
    dataset = datasets.Dataset.from_pandas(pandas.read_csv(file(SUMS), dtype=str))
    dataset.to_parquet("rows.parquet")
    dataset.to_json("rows.jsonl")
    dataset.save_to_disk("saved")
    mapped = datasets.load_from_disk("saved")
    sequences = [
        loaded(data) for data in ("rows.csv", "rows.parquet", "rows.jsonl", "saved", mapped)
    ]
    for path in [*Path().glob("rows.*"), *Path("saved").glob("*.arrow")]:
        changed = path.read_bytes().replace(b"twos", b"tens")
        with path.open("r+b") as opened:
            opened.write(changed)
    assert mapped[0]["prompt"] == "Two tens?"
    assert [rows[0].row["prompt"] for rows in sequences] == ["Two twos?"] * 5
