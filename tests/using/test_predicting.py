"""`predict`, `load` and `chat`, against plain transformers."""

import csv
import io
import json
import math
import shutil
import signal
from pathlib import Path

import jsonschema
import pandas
import pytest
import tiny
import torch
import transformers
import warm

import treadle
from treadle.cli.main import main
from treadle.domains.language.prediction.journal import Journal
from treadle.lm.engine.engine import LocalEngine
from treadle.lm.prediction.forms import JsonForm

pytestmark = pytest.mark.slow

LABELS = ["Fruit", "Tool", "Town"]
WORDS = ["pear", "saw", "oslo"]


class Stock:
    """The reference."""

    def __init__(self, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def context(self, messages):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )

    def reply(self, messages, **options):
        context = self.context(messages)
        tokens = self.model.generate(torch.tensor([context]), do_sample=False, **options)
        return self.tokenizer.decode(tokens[0, len(context) :], skip_special_tokens=True)

    def probability(self, messages, reply, end="</s>"):
        tokens = self.tokenizer.encode(reply + end)
        return (
            tiny.stock_logprobs(self.model, self.context(messages), tokens)
            .double()
            .sum()
            .exp()
            .item()
        )


@pytest.fixture(scope="module")
def stock(classifier):
    return Stock(classifier / "model")


@pytest.fixture(scope="module")
def model(classifier):
    with treadle.load(classifier) as loaded:
        yield loaded


def read(name):
    with Path(name).open(newline="") as file:
        return list(csv.DictReader(file))


def write_texts(count, name="new.csv"):
    lines = [f"{number},{number % 90} {WORDS[number % 3]}\n" for number in range(count)]
    Path(name).write_text("Id,Text\n" + "".join(lines))


def test_a_file_gets_the_labels_and_probabilities_of_transformers(classifier, stock, capsys):
    write_texts(300)
    assert main(["predict", str(classifier), "--data", "new.csv", "--out", "out/done.csv"]) == 0
    rows = read("out/done.csv")
    assert list(rows[0]) == ["Id", "Text", "prediction", "confidence"]
    assert [{"Id": row["Id"], "Text": row["Text"]} for row in rows] == read("new.csv")
    assert [row["prediction"] for row in rows] == LABELS * 100
    for row in rows[::37]:
        assert row["prediction"] == stock.reply(row["Text"])
        expected = stock.probability(row["Text"], row["prediction"])
        assert float(row["confidence"]) == pytest.approx(expected, rel=1e-3)
    assert [path.name for path in Path("out").iterdir()] == ["done.csv"]
    assert "Tool   100  33%" in capsys.readouterr().out


def test_a_reply_that_is_no_label_becomes_the_likeliest_label(model, stock, either_kernels):
    labels = ["Tea", "Toolbox", "Fruity"]
    texts = ["1 pear", "2 saw", "3 oslo"]
    for text, prediction in zip(texts, model.predict(texts, labels=labels), strict=True):
        probabilities = {label: stock.probability(text, label) for label in labels}
        assert prediction.text == max(probabilities, key=probabilities.get)
        assert prediction.confidence == pytest.approx(max(probabilities.values()), rel=1e-2)
    # A reply that differs from a label only in case is that label.
    assert model.predict("2 saw", labels=["tool", "x"]) == model.predict("2 saw")._replace(
        text="tool"
    )


def test_a_reply_is_held_to_a_schema(classifier, stock, monkeypatch):
    # The probability is that of the reply with its line breaks.
    replies = []
    read = JsonForm.read
    monkeypatch.setattr(
        JsonForm, "read", lambda form, text: replies.append(text) or read(form, text)
    )
    schema = {
        "type": "object",
        "properties": {"kind": {"enum": ["a", "b"]}},
        "required": ["kind"],
    }
    Path("schema.json").write_text(json.dumps(schema))
    with treadle.load(classifier, json_schema="schema.json") as loaded:
        prediction = loaded.predict("2 saw")
    jsonschema.validate(json.loads(prediction.text), schema)
    assert prediction.text in ('{"kind": "a"}', '{"kind": "b"}')
    expected = stock.probability("2 saw", replies[-1])
    assert math.log(prediction.confidence) == pytest.approx(math.log(expected), rel=1e-3)
    with treadle.load(classifier, json_schema=schema, max_tokens=3) as loaded:
        assert "cut off" in loaded.predict("2 saw").problem


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0.3}, {"top_k": 1}, {"temperature": 1, "top_p": 0.5}], ids=str
)
def test_sampling_does_not_change_what_a_confidence_means(classifier, stock, sampling):
    texts = ["hello", "12 pew", "13 sal", "14 osar", "15 saw", "16 pearsaw", "17 o", "18 soar"]
    with treadle.load(classifier, labels="", **sampling) as loaded:
        predictions = loaded.predict(texts)
    finished = [pair for pair in zip(texts, predictions, strict=True) if pair[1].text in LABELS]
    expected = [stock.probability(text, prediction.text) for text, prediction in finished]
    assert [prediction.confidence for _, prediction in finished] == pytest.approx(
        expected, rel=1e-3
    )
    assert min(expected) < 0.995


def test_a_mix_answers_with_the_prompt_of_the_task_that_is_named(classifier, stock):
    rows = [{"text": f"{number}", "kind": "Tool"} for number in range(4)]
    table = {"data": rows, "answer_column": "kind", "reward": "exact", "labels": LABELS}
    tasks = {word: table | {"prompt_template": f"{{text}} {word}"} for word in ("saw", "oslo")}
    treadle.train(model=classifier, tasks=tasks, steps=1, lr=0, inline=True, out="mix")
    with pytest.raises(treadle.UserError, match="--task: saw, oslo"):
        treadle.load("mix")
    with treadle.load("mix/model", task="oslo") as loaded:
        prediction = loaded.predict("7")
    assert prediction.confidence == pytest.approx(stock.probability("7 oslo", "Town"), rel=1e-3)

    result = treadle.evaluate(
        classifier, against="mix", task="oslo", data=[rows[0] | {"text": "8 saw"}], inline=True
    )
    assert (result["comparison"]["before"]["mean"], result["reward"]) == (0, 1)


def test_objects_are_closed_only_where_every_needed_key_is_listed():
    inner = {"properties": {"a": {}}}
    kept = [
        inner | {"additionalProperties": True},
        inner | {"required": ["b"]},
        inner | {"anyOf": [{"properties": {"b": {}}}]},
        {"allOf": [inner, {"properties": {"b": {}}}]},
        {"type": "object"},
    ]
    assert [JsonForm(schema).schema_to_generate for schema in kept] == kept
    closed = inner | {"additionalProperties": False}
    assert JsonForm({"items": inner}).schema_to_generate == {"items": closed}
    reply = '```json\n{ "a" :"x, \\" y:z" ,\n"b":[1 ,2.50] }\n```'
    assert JsonForm(inner).read(reply) == '{"a": "x, \\" y:z", "b": [1, 2.50]}'


def test_python_takes_texts_rows_and_frames(model):
    assert model.labels == LABELS
    frame = pandas.DataFrame({"id": [1, 2, 3], "text": ["4 saw", None, "5 pear"]})
    columns = (frame["text"], frame["text"].astype("string"), iter(["4 saw", None, "5 pear"]))
    for rows in (frame, frame.to_dict("records"), *columns):
        predictions = model.predict(rows)
        assert [prediction.text for prediction in predictions] == ["Tool", "", "Fruit"]
        assert predictions[1] == ("", None, "the prompt is empty or missing")
    assert model.predict({"foo": "6 oslo"}).text == model.chat("6 oslo").text == "Town"
    assert model.predict([]) == []
    assert model.predict([7, 2.0]) == model.predict(["7", "2"])


def test_an_untrained_model_is_told_the_labels(byte_model):
    reference = Stock(byte_model)
    instruction = "Classify the message. Reply with only one of these:\nyes\nnow"
    chat = [{"role": "system", "content": instruction}, {"role": "user", "content": "Well?"}]
    with treadle.load(byte_model, labels="yes,now", dtype="float32") as loaded:
        prediction = loaded.predict("Well?")
    probabilities = {label: reference.probability(chat, label) for label in ("yes", "now")}
    share = probabilities[prediction.text] / sum(probabilities.values())
    assert prediction.confidence == pytest.approx(share, abs=1e-4)
    assert 0.5 < share < 0.999


def test_thoughts_are_left_out_of_the_answer_and_its_confidence():
    reply = "<think>hm</think>\n\nyes"
    thinker = tiny.model(vocab_size=258)
    tokenizer = tiny.byte_tokenizer()
    context = tokenizer.encode("<s>u:q</s><s>a:")
    tokens = tokenizer.encode(reply + "</s>")
    optimiser = torch.optim.Adam(thinker.parameters(), 1e-2)
    while tiny.stock_logprobs(thinker, context, tokens).min() < -0.5:
        optimiser.zero_grad()
        (-tiny.stock_logprobs(thinker, context, tokens).sum()).backward()
        optimiser.step()
    thinker.save_pretrained("thinker")
    tokenizer.save_pretrained("thinker")

    with treadle.load("thinker", dtype="float32") as loaded:
        prediction = loaded.predict("q")
    expected = tiny.stock_logprobs(thinker, context, tokens)[-4:].sum().exp().item()
    assert prediction == ("yes", pytest.approx(expected, rel=1e-3), "")


def test_rows_without_an_answer_stay_and_say_why(classifier):
    rows = [{"text": "1 saw", "prediction": "old"}, {"text": " "}, {"text": "a " * 1500}, {"n": 1}]
    Path("new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    result = treadle.predict(classifier, data="new.jsonl", out="done.jsonl")
    done = [json.loads(line) for line in Path("done.jsonl").read_text().splitlines()]
    assert all(row.items() <= line.items() for row, line in zip(rows, done, strict=True))
    assert [line["prediction_2"] for line in done] == ["Tool", "", "", ""]
    assert "the context holds 2048" in done[2]["problem"]
    assert (result["problems"], result["first_problem"]) == (
        3,
        "new.jsonl, line 2: the prompt is empty or missing",
    )


def test_the_models_template_is_filled_in(classifier, stock):
    shutil.copytree(classifier / "model", "model")
    usage = json.loads(Path("model/treadle_config.json").read_text())
    usage |= {"prompt_column": None, "prompt_template": "{number} {word}"}
    Path("model/treadle_config.json").write_text(json.dumps(usage))
    with treadle.load("model") as loaded:
        prediction = loaded.predict({"Word": "oslo", "Number": 7})
        with pytest.raises(treadle.UserError, match="has no column 'number'"):
            loaded.predict("7 oslo")
    assert prediction.confidence == pytest.approx(stock.probability("7 oslo", "Town"), rel=1e-3)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("id,kind\n1,Tool\n2,Town\n", {}, "has no column 'text'"),
        ("text\n", {}, "has no rows"),
        ("my first pear\nmy other saw\n", {}, "may begin with a row of data"),
        ("a,b\n1 long pear,some long saw\n2 other pears,the saws\n", {}, "--prompt-column a"),
        ("text,n\n" + "a,1\n" * 600 + "b,2,3\n", {}, "line 602"),
        ("text\na\n", {"out": "new.csv"}, "exists already"),
        ("text\na\n", {"prompt_column": "txt"}, "Did you mean 'text'"),
        ("text\na\n", {"json_schema": '{"type": "objekt"}'}, "not a JSON schema"),
        ("text\na\n", {"json_schema": "{}", "labels": "a,b"}, "Keep one"),
        ("text\na\n", {"json_schema": {"$ref": "other.json"}}, "cannot be enforced"),
    ],
    ids=range(10),
)
def test_mistakes_are_named_and_leave_nothing(classifier, content, settings, message):
    Path("new.csv").write_text(content)
    with pytest.raises(treadle.UserError, match=message):
        treadle.predict(classifier, **{"data": "new.csv", "out": "done.csv"} | settings)
    assert [path.name for path in Path().iterdir()] == ["new.csv"]
    assert Path("new.csv").read_text() == content


KILLED = """
import os, sys, treadle
from treadle.domains.language.prediction.journal import Journal

add = Journal.add
def add_and_die(self, *arguments):
    add(self, *arguments)
    if len(self) == 150:
        os.kill(os.getpid(), int(sys.argv[2]))
Journal.add = add_and_die
treadle.predict(sys.argv[1], data="new.csv", out="done.csv")
"""


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_kill_loses_no_finished_row(classifier, monkeypatch, number):
    write_texts(600)
    Path("killed.py").write_text(KILLED)
    process = warm.run(["killed.py", str(classifier), str(number.value)], timeout=300)
    assert process.returncode != 0
    assert not Path("done.csv").exists()
    with Path("done.csv.partial").open("a") as journal:
        journal.write('[599, "Fruit", 0.')

    with pytest.raises(treadle.UserError, match="differed in its settings"):
        treadle.predict(classifier, data="new.csv", out="done.csv", system="Other.")
    requests = []
    generate = LocalEngine.generate
    monkeypatch.setattr(
        LocalEngine, "generate", lambda *given: requests.append(given) or generate(*given)
    )
    result = treadle.predict(classifier, data="new.csv", out="done.csv")
    assert 150 <= result["resumed_rows"] < 600
    assert len(requests) == 600 - result["resumed_rows"]
    assert [row["prediction"] for row in read("done.csv")] == LABELS * 200
    assert not Path("done.csv.partial").exists()


def test_a_journal_sorts_its_rows_and_has_one_writer():
    journal = Journal(Path("out.csv"), {"data": "a"})
    for number in (2, 0, 4):
        journal.add(number, treadle.Prediction(str(number), 1.0))
    with pytest.raises(treadle.UserError, match="Another command"):
        Journal(Path("out.csv"), {"data": "a"})
    journal.close()
    with pytest.raises(treadle.UserError, match="differed in its data"):
        Journal(Path("out.csv"), {"data": "b"})

    journal = Journal(Path("out.csv"), {"data": "a"})
    for number in [number for number in range(5) if number not in journal][::-1]:
        journal.add(number, treadle.Prediction(str(number), 1.0))
    assert [prediction.text for prediction in journal.in_order()] == list("01234")
    journal.close()


def test_chat_answers_a_classifiers_lines_one_by_one(classifier, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("1 saw\n\n/help\n2 pear\n/quit\n3 oslo\n"))
    assert main(["chat", str(classifier)]) == 0
    assert capsys.readouterr().out == "Tool\nFruit\n"


@pytest.mark.parametrize("is_terminal", [False, True])
def test_chat_remembers_until_it_is_told_not_to(model_folder, monkeypatch, capsys, is_terminal):
    reference = Stock(model_folder)
    history = [{"role": "user", "content": "one"}]
    first = reference.reply(history, max_new_tokens=5).strip()
    history += [{"role": "assistant", "content": first}, {"role": "user", "content": "two"}]
    second = reference.reply(history, max_new_tokens=5).strip()
    alone = reference.reply("two", max_new_tokens=5).strip()
    assert second != alone

    typed = io.StringIO("one\ntwo\n/new\ntwo\n")
    typed.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stdin", typed)
    assert main(["chat", model_folder, "--max-tokens", "5", "--dtype", "float32"]) == 0
    assert capsys.readouterr().out.replace(">", "").split() == f"{first} {second} {alone}".split()
