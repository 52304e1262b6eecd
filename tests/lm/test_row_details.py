"""What an episode's record holds of its row."""

import json

import numpy as np
from PIL import Image

from treadle.lm.metrics.row_details import row_details
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row

KEY = "sk-" + "a1" * 20


def details(row, prompt="", answer=None, **more):
    return row_details(Example("row 1", Row(row), prompt, answer, **more))


def test_the_prompt_and_the_answer_are_not_repeated_and_an_equal_column_stays():
    row = {"id": 1, "text": "One?", "label": 1, "tags": ["a", "é"], "note": None}
    assert details(row, "One?", 1) == {
        "answer": "1",
        "columns": {"id": "1", "tags": '["a", "é"]', "note": ""},
    }
    messages = [{"role": "user", "content": "One?"}]
    assert details({"messages": messages, "id": 2}, messages)["columns"] == {"id": "2"}


def test_a_task_s_row_is_whole_and_live_traffic_has_none():
    assert details({"prompt": "Walk."}) == {"answer": None, "columns": {"prompt": "Walk."}}
    assert row_details(None) == {"answer": None, "columns": {}}


def test_no_image_is_stored():
    row = {
        "pillow": Image.new("RGB", (4, 4)),
        "cell": {"bytes": b"\x89PNG", "path": "cat.png"},
        "urls": ["data:image/png;base64,AAAA"],
        "pixels": np.zeros((8, 8, 3)),
    }
    assert details(row)["columns"] == {
        "pillow": "[image]",
        "cell": '{"bytes": "[image]", "path": "cat.png"}',
        "urls": '["[image]"]',
        "pixels": "[array of shape (8, 8, 3)]",
    }


def test_a_large_row_is_bounded():
    row = {f"column {number}": "x" * 10_000 for number in range(100)}
    result = details(row, answer="y" * 10_000)
    assert result["answer"] == "y" * 3999 + "…"
    assert list(result["columns"].values()) == ["x" * 499 + "…"] * 30


def test_a_secret_is_masked_by_its_name_and_where_the_cell_is_cut():
    row = {"api_key": "hunter2hunter2", "env": {"db_password": "hunter3"}, "log": " " * 485 + KEY}
    text = json.dumps(details(row))
    assert "hunter" not in text
    assert "sk-a1" not in text
    assert text.count("<secret>") == 3
