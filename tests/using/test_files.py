"""Rows are read a few at a time and written again, and nothing in them changes on the way."""

import csv
import datetime
import gzip
import json
import tracemalloc
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from treadle import UserError
from treadle.tasks.data.streaming import RowStream
from treadle.tasks.data.writing import FileStyle, RowWriter

ROWS = [
    {"Ticket ID": "007", "Text": 'He said "no",\nand left', "Price": "1,50"},
    {"Ticket ID": "008", "Text": "Größe 日本", "Price": ""},
    {"Ticket ID": "009", "Text": "@sam +44 20", "Price": "-3"},
]


def copy(source, target, encoding="utf-8", replies=None):
    stream = RowStream(source, encoding, {"text"})
    writer = RowWriter(Path(target), stream.style())
    for batch in stream.batches():
        writer.inspect([row.cells for row in batch])
    writer.check_columns()
    rows = (row.cells for batch in stream.batches() for row in batch)
    if replies is None:
        writer.write(rows, {})
    else:
        answered = (row | {"reply": reply} for row, reply in zip(rows, replies, strict=True))
        writer.write(answered, {"reply": str})
    return writer


def save(name, rows, encoding="utf-8", delimiter=","):
    if name.endswith((".csv", ".tsv")):
        with Path(name).open("w", newline="", encoding=encoding) as file:
            writer = csv.DictWriter(file, rows[0], delimiter="\t" if "tsv" in name else delimiter)
            writer.writeheader()
            writer.writerows(rows)
    elif name.endswith(".jsonl"):
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif name.endswith(".json"):
        Path(name).write_text(json.dumps(rows, indent=2))
    elif name.endswith(".parquet"):
        parquet.write_table(pa.Table.from_pylist(rows), name)
    else:
        workbook = openpyxl.Workbook()
        for cells in [rows[0], *(row.values() for row in rows)]:
            workbook.active.append(list(cells))
        workbook.save(name)


def read(name):
    """With other readers than Treadle's."""
    if name.endswith((".csv", ".tsv")):
        with Path(name).open(newline="", encoding="utf-8-sig") as file:
            return list(csv.DictReader(file, delimiter="\t" if "tsv" in name else ","))
    if name.endswith(".jsonl"):
        return [json.loads(line) for line in Path(name).read_text().split("\n")[:-1]]
    if name.endswith(".json"):
        return json.loads(Path(name).read_text())
    if name.endswith(".parquet"):
        return parquet.read_table(name).to_pylist()
    header, *rows = openpyxl.load_workbook(name).active.values
    return [{key: cell or "" for key, cell in zip(header, row, strict=True)} for row in rows]


FORMATS = ["csv", "tsv", "jsonl", "json", "parquet", "xlsx"]


@pytest.mark.parametrize("source", FORMATS)
@pytest.mark.parametrize("target", FORMATS)
def test_names_cells_and_order_are_kept(source, target):
    save(f"in.{source}", ROWS)
    copy(f"in.{source}", f"out.{target}")
    assert read(f"out.{target}") == ROWS
    assert list(read(f"out.{target}")[0]) == list(ROWS[0])


def test_a_csv_file_is_written_as_it_came():
    save("in.csv", ROWS, encoding="utf-8-sig", delimiter=";")
    copy("in.csv", "out.csv")
    assert Path("out.csv").read_bytes() == Path("in.csv").read_bytes()

    Path("old.csv").write_bytes("Report\n\ntext;n\nGröße;1\n".encode("cp1252"))
    copy("old.csv", "new.csv", encoding="cp1252")
    assert Path("new.csv").read_bytes() == "text;n\r\nGröße;1\r\n".encode("utf-8-sig")


def test_parquet_keeps_its_types_and_json_its_ragged_rows():
    table = pa.table(
        {
            "text": ["a", "b"],
            "day": [datetime.date(2020, 1, 2), None],
            "small": pa.array([1, 2], pa.int8()),
            "inner": [{"x": 1}, {"y": "z"}],
            "raw": pa.array(['{"a": 1}', None], pa.json_()),
        }
    )
    parquet.write_table(table, "in.parquet")
    copy("in.parquet", "out.parquet")
    assert parquet.read_table("out.parquet").equals(parquet.read_table("in.parquet"))

    ragged = [{"Prompt": "a", "id": 2**70}, {"Prompt": "b\ud800", "tags": ["x"], "ok": True}]
    Path("in.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, ragged)).encode()))
    copy("in.jsonl.gz", "out.jsonl")
    assert read("out.jsonl") == ragged
    copy("in.jsonl.gz", "out.xlsx")
    assert read("out.xlsx")[0]["id"] == str(2**70)


def test_json_gets_no_nan_and_a_workbook_keeps_its_errors():
    save("in.parquet", [{"text": "a", "size": float("nan")}])
    copy("in.parquet", "out.json")
    assert read("out.json") == [{"text": "a", "size": None}]
    save("in.xlsx", [{"text": "a", "size": "#N/A"}])
    copy("in.xlsx", "out.csv")
    assert read("out.csv") == [{"text": "a", "size": "#N/A"}]


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize("heading", ["Message", "text"])
def test_no_row_of_a_single_column_is_taken_for_its_header(suffix, heading):
    save(f"in.{suffix}", [{heading: text} for text in ("one", "text", "two")])
    with pytest.raises(UserError, match="not clear whether this is a row"):
        copy(f"in.{suffix}", "out.csv")


def test_a_workbook_keeps_its_numbers_and_dates():
    cells = {"text": "a", "cost": 12.5, "day": datetime.datetime(2027, 1, 3), "code": 7, "ok": True}
    save("in.xlsx", [cells])
    workbook = openpyxl.load_workbook("in.xlsx")
    workbook.active["D2"].number_format = "000"
    workbook.save("in.xlsx")

    copy("in.xlsx", "out.xlsx")
    assert read("out.xlsx") == [cells]
    assert openpyxl.load_workbook("out.xlsx").active["D2"].number_format == "000"
    for name in ("out.csv", "out.parquet", "out.json"):
        copy("in.xlsx", name)
        assert list(read(name)[0].values()) == ["a", "12.5", "2027-01-03", "007", "TRUE"]


def test_a_number_gets_a_decimal_comma_between_semicolons():
    writer = RowWriter(Path("out.csv"), FileStyle(delimiter=";"))
    writer.inspect([{"text": "1.5"}])
    writer.write([{"text": "1.5", "confidence": 0.25}], {"confidence": float})
    assert Path("out.csv").read_text() == "text;confidence\n1.5;0,25\n"


def test_text_stays_text_in_a_spreadsheet():
    replies = ["=1+1", "- a point", "@x", " +cmd", "-1.5", "+", "fine"]
    texts = ['=HYPERLINK("a")', "@SUM(1)", "-2+3+cmd|' /C calc'!A0", "@sam", "+44 20", "- a", "b"]
    save("in.jsonl", [{"text": text} for text in texts])

    writer = copy("in.jsonl", "out.csv", replies=replies)
    rows = read("out.csv")
    assert [row["reply"] for row in rows] == [f"'{each}" for each in replies[:4]] + replies[4:]
    assert [row["text"] for row in rows] == [f"'{each}" for each in texts[:3]] + texts[3:]
    assert "7 of the cells" in writer.notices[0]

    copy("in.jsonl", "out.xlsx", replies=replies)
    assert [row["reply"] for row in read("out.xlsx")] == replies
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert {cell.data_type for row in sheet for cell in row} == {"s"}


@pytest.mark.parametrize(
    ("content", "target", "message"),
    [
        ('{"text": "a"}\n' * 60 + '{"text": }\n', "out.csv", r"line 61: not valid JSON.*line 61,"),
        ('{"text": "a"}\n{"text": 1}\n', "out.parquet", "one type for each column"),
        ('{"text": "a", "meta": {}}', "out.parquet", "Write .jsonl"),
        (json.dumps({"text": "a" * 40_000}), "out.xlsx", "32,767 characters"),
        ('{"text": "a"}', "out.txt", "must end in one of"),
        ('{"text": "a"}', "in.jsonl/out.csv", "cannot write into"),
    ],
    ids=range(6),
)
def test_what_cannot_be_written_is_refused_and_leaves_nothing(content, target, message):
    Path("in.jsonl").write_text(content)
    with pytest.raises(UserError, match=message):
        copy("in.jsonl", target)
    assert [path.name for path in Path().iterdir()] == ["in.jsonl"]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_file_is_not_held_in_memory(suffix):
    peaks = []
    for count in (600, 2400):
        save(f"{count}.{suffix}", [{"text": f"{row} " + "word " * 200} for row in range(count)])
        tracemalloc.start()
        try:
            copy(f"{count}.{suffix}", f"out-{count}.csv")
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]
