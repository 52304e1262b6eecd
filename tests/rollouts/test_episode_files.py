"""`treadle rollout` into a file, and `sft` on that file."""

import json
import os
import signal
import subprocess
import time
from contextlib import closing
from pathlib import Path

import datasets
import pandas as pd
import pytest
import runs
import scripted
import tiny
import torch
import transformers
import warm

import treadle
from treadle.cli.main import main
from treadle.domains.language.build import LoadedModel
from treadle.domains.language.rollouts.episode_file import EpisodeFile
from treadle.lm.chat.sampled_transcripts import TOKENIZED_AGAIN

pytestmark = pytest.mark.slow

QUICK = {"dtype": "float32", "device": "cpu", "inline": True}


def read(path="episodes.jsonl"):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def digits(completion, prompt):
    if prompt == "say h":
        raise OSError("the judge is down")
    return float(any(map(str.isdigit, completion)))


@pytest.fixture(scope="module")
def plain(model_folder, tmp_path_factory):
    """The settings, the result and the file of one command, whose last row cannot be scored."""
    rows = [{"prompt": f"say {letter}", "answer": letter} for letter in "abcdefgh"]
    settings = {"data": rows, "reward": digits, "samples": 4, "max_tokens": 4, "temperature": 0.7}
    settings |= QUICK | {"system": "be brief"}
    path = tmp_path_factory.mktemp("plain") / "episodes.jsonl"
    return settings, treadle.rollout(model_folder, **settings, out=path), path


@pytest.fixture
def script(monkeypatch):
    """Let models say what a function of the prompt's text gives, in place of sampling."""

    def use(replies):
        def build(loaded):
            engine = scripted.Engine(loaded.plan.files.tokenizer, replies)
            engine.sleep = lambda: None
            return engine

        monkeypatch.setattr(LoadedModel, "_build_engine", build)

    return use


def imitate(model, data="episodes.jsonl", **settings):
    """Return a run of one epoch, and the context and the tokens of each call that it trained."""
    run = treadle.train(model=model, algorithm="sft", data=data, epochs=1, **QUICK | settings)
    calls = [call for episode in runs.episodes(run) for call in episode["calls"]]
    return run, sorted((call["context"], call["tokens"]) for call in calls)


def replies_of(contexts):
    return sorted(
        (context["tokens"][: reply["start"]], context["tokens"][reply["start"] : reply["end"]])
        for context in contexts
        for reply in context["replies"]
    )


def test_logprobs_are_those_of_transformers_and_the_summary_is_true(plain, model_folder):
    _, result, path = plain
    episodes = read(path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    words = tiny.tokenizer()
    assert sorted((each["row_number"], each["sample"]) for each in episodes) == [
        (row, sample) for row in range(8) for sample in range(4)
    ]
    for episode in episodes:
        (context,) = episode["contexts"]
        start = context["mask"].index(1)
        prompt = context["tokens"][:start]
        question = json.loads(episode["row"])["prompt"]
        assert words.decode(prompt) == f"<s>s:be brief</s><s>u:{question}</s><s>a:"
        assert json.loads(context["messages"])[0] == {"role": "system", "content": "be brief"}
        expected = tiny.stock_logprobs(stock, prompt, context["tokens"][start:], 0.7)
        assert torch.allclose(torch.tensor(context["logprobs"][start:]), expected, atol=1e-4)
        assert context["model"] == model_folder

    excluded = [each for each in episodes if each["row_number"] == 7]
    assert {(each["reward"], each["excluded"]) for each in excluded} == {(None, "error")}
    assert "the judge is down" in excluded[0]["error"]
    rewards = [each["reward"] for each in episodes if each["row_number"] < 7]
    assert set(rewards) == {0, 1}
    assert result["excluded"] == {"error": 4}
    assert result["reward"] == result["pass_rate"] == pytest.approx(sum(rewards) / 28)
    low, high = result["intervals"]["reward"]
    assert low < result["reward"] < high


def test_a_cut_at_any_byte_loses_only_the_unfinished_row(plain):
    _, _, path = plain
    whole = path.read_bytes()
    lines = whole.splitlines(keepends=True)
    line_ends = [len(b"".join(lines[:number])) for number in range(10)]
    cuts = {cut for end in line_ends for cut in (end - 1, end, end + 1, end + 40) if cut >= 0}
    fingerprints = json.loads(read(path)[0]["inputs"])
    for cut in cuts:
        Path("cut.jsonl").write_bytes(whole[:cut])
        whole_rows = whole[:cut].count(b"\n") // 4
        with closing(EpisodeFile(Path("cut.jsonl"), fingerprints, rows=8)) as file:
            assert file.finished_rows == whole_rows
        assert Path("cut.jsonl").read_bytes() == b"".join(lines[: 4 * whole_rows])


def test_a_resume_samples_the_same_and_refuses_other_work(plain, model_folder):
    settings, result, path = plain
    settings = settings | {"out": "episodes.jsonl"}
    begun = path.read_bytes()[: path.stat().st_size // 2]
    Path("episodes.jsonl").write_bytes(begun)
    other_model = tiny.save(Path("other"), initializer_range=0.3)
    for model, change, what in [
        (other_model, {}, "its model\\."),
        (model_folder, {"data": settings["data"][::-1]}, "its data\\."),
        (model_folder, {"reward": lambda completion: 1.0}, "its task\\."),
        (model_folder, {"temperature": 1.0}, r"its temperature \(0\.\d+ there, 1\.0 now\)\. Undo"),
    ]:
        with pytest.raises(treadle.UserError, match=f"differed in {what}"):
            treadle.rollout(model, **settings | change)
        assert Path("episodes.jsonl").read_bytes() == begun

    resumed = treadle.rollout(model_folder, **settings)
    assert 0 < resumed["resumed_rows"] < 8
    assert resumed["reward"] == pytest.approx(result["reward"])

    def tokens(episodes):
        return sorted((each["row_number"], each["contexts"][0]["tokens"]) for each in episodes)

    assert tokens(read()) == tokens(read(path))


@pytest.mark.parametrize("text", ['{"prompt": "mine"}\n', "no line break", "edited"])
def test_no_other_file_is_written_to(plain, model_folder, text):
    settings, _, path = plain
    if text == "edited":
        text = "".join(path.read_text().splitlines(keepends=True)[1:])
    Path("mine.jsonl").write_text(text)
    with pytest.raises(treadle.UserError, match="Choose another --out"):
        treadle.rollout(model_folder, **settings, out="mine.jsonl")
    assert Path("mine.jsonl").read_text() == text


THREE_ROWS_AT_ONCE = """
from treadle.cli.main import main
from treadle.domains.language.rollouts import runner

runner.EPISODES_AT_ONCE = 6
raise SystemExit(main())
"""
GATED_TASK = """
import asyncio
from pathlib import Path

async def play(episode, row):
    await episode.chat("say a")
    while row["number"] == 0 and not Path("open").exists():
        await asyncio.sleep(0.01)
    return 1.0
"""


def test_no_row_waits_for_a_slow_one_and_signals_lose_nothing(model_folder, capsys):
    """The first row cannot end before it is let, and there are more rows than start at once."""
    Path("task.py").write_text(GATED_TASK)
    write("rows.jsonl", [{"number": number} for number in range(8)])
    samples = 2
    Path("narrow.py").write_text(THREE_ROWS_AT_ONCE)
    command = ["rollout", model_folder, "--data", "rows.jsonl", "--task", "task.py:play"]
    command += ["--samples", str(samples), "--max-tokens", "1", "--inline", "--dtype", "float32"]
    command += ["--out", "episodes.jsonl"]

    def lines():
        return Path("episodes.jsonl").read_bytes().count(b"\n")

    Path("episodes.jsonl").touch()
    with warm.Popen(["narrow.py", *command]) as process:
        try:
            deadline = time.monotonic() + 300
            while lines() < 7 * samples:
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.05)
            assert main(command) == 2
            assert "Another command is writing" in capsys.readouterr().err
        finally:
            process.kill()
    assert {each["row_number"] for each in read()} == set(range(1, 8))

    with warm.Popen(["narrow.py", *command], stderr=subprocess.PIPE, text=True) as process:
        assert any("Going on after the 7 rows" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert "Stopped after 7 of 8 rows" in process.stderr.read()
    assert process.returncode == 128 + signal.SIGINT

    Path("open").touch()
    assert main(command) == 0
    assert f"{8 * samples} episodes on 8 rows" in capsys.readouterr().out
    assert sorted((each["row_number"], each["sample"]) for each in read()) == [
        (row, sample) for row in range(8) for sample in range(samples)
    ]


def test_sft_trains_the_sampled_tokens_of_each_rows_best(plain, model_folder, capsys):
    _, _, path = plain
    first_passes = {}
    for episode in read(path):
        if episode["passed"]:
            is_whole = episode["end_reason"] != "truncated"
            first_passes.setdefault((episode["row_number"], is_whole), episode)
    best = {row: episode for (row, _), episode in sorted(first_passes.items())}
    held_out_row, *_ = best
    held_out = [json.loads(best.pop(held_out_row)["row"])]

    frame = pd.read_json(path, lines=True)
    run, trained = imitate(model_folder, frame, eval_data=held_out, reward="exact", max_tokens=2)
    assert trained == replies_of(episode["contexts"][0] for episode in best.values())
    said = " ".join(capsys.readouterr().err.split())
    assert f"Imitating {len(best) + 1} of 32 episodes" in said
    assert "are also held out, so they are left out of training" in said
    assert TOKENIZED_AGAIN not in said
    assert json.loads((run.path / "model/treadle_config.json").read_text())["system"] == "be brief"

    rows = [json.loads(episode["row"]) for episode in best.values()]
    result = treadle.evaluate(run.path, data=rows + held_out)
    assert result["trained_rows_left_out"] == len(rows)

    treadle.rollout(run.path, data=rows + held_out, samples=1, out="again.jsonl")
    marked = [json.loads(each["row"]) for each in read("again.jsonl") if each["held_out"]]
    assert marked == held_out
    assert read("again.jsonl")[0]["contexts"][0]["model"] == str((run.path / "model").resolve())


def test_episodes_that_cannot_be_imitated_are_refused(plain, model_folder):
    _, _, path = plain
    episodes = read(path)
    passed = next(episode for episode in episodes if episode["passed"])
    for rows, settings, why in [
        (episodes, {"pass_threshold": 2}, "None of the 32 episodes has passed"),
        (episodes, {"algorithm": "grpo", "reward": "exact"}, "only --algorithm sft"),
        ([passed | {"held_out": True}], {}, "held-out rows, which are never trained on"),
        ([passed, passed | {"held_out": True}], {}, "held-out rows, which are never trained on"),
        ([passed, {"prompt": "a", "answer": "b"}], {}, "line 2 is not an episode"),
        ([passed | {"contexts": [passed["contexts"][0] | {"messages": "[{"}]}], {}, "line 1"),
    ]:
        write("data.jsonl", rows)
        with pytest.raises(treadle.UserError, match=why):
            treadle.train(
                **{"model": model_folder, "algorithm": "sft", "data": "data.jsonl"} | settings
            )


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def duel(episode, row):
    solver = episode.role("solver")
    await solver.run(f"Add {row['a']} and 2.", tools=[add])
    critic = episode.role("critic")
    await critic.chat("Judge.")
    await episode.role("judge").chat("Decide.")
    solver.reward = float(row["a"] == 1)
    critic.reward = 1 - solver.reward
    episode.log(**{f"only_in_{row['a']}": row["a"]})
    return 1.0


# The chat template would write this call with other spaces.
ODD_CALL = '<tool_call>{"name":"add",  "arguments":{"a":1,"b":2}}</tool_call>'


def duel_replies(prompt):
    if "Add" not in prompt.rpartition("<s>u:")[2]:
        return "Fine."
    return ODD_CALL


def test_turns_tools_and_roles_are_kept_for_the_same_model_and_for_another(
    byte_model, script, capsys
):
    script(duel_replies)
    policies = {"judge": {"frozen": True}}
    rows = [{"a": 1}, {"a": 5}]
    settings = {"data": rows, "task": duel, "policies": policies, "samples": 1}
    treadle.rollout(byte_model, **settings, **QUICK, out="episodes.jsonl")
    won, lost = sorted(read(), key=lambda episode: episode["row_number"])
    solver = won["contexts"][0]
    assert [(each["role"], each["frozen"]) for each in won["contexts"]] == [
        ("solver", False),
        ("critic", False),
        ("judge", True),
    ]
    words = tiny.byte_tokenizer()
    chosen = [token for token, mask in zip(solver["tokens"], solver["mask"], strict=True) if mask]
    assert words.decode(chosen) == f"{ODD_CALL}</s>Fine.</s>"
    messages = json.loads(solver["messages"])
    assert [message["role"] for message in messages] == ["user", "assistant", "tool", "assistant"]
    assert messages[2]["content"] == "3"
    assert json.loads(solver["tools"])[0]["function"]["name"] == "add"
    assert "tool_call" in {event["kind"] for event in json.loads(won["events"])}

    # Each line is a chunk of its own, as in a large file whose later episodes are unlike its first.
    opened = datasets.Dataset.from_json("episodes.jsonl", chunksize=64, cache_dir="cache")
    assert opened.to_list() == read()

    _, trained = imitate(byte_model)
    assert trained == replies_of([solver, lost["contexts"][1]])
    assert TOKENIZED_AGAIN not in " ".join(capsys.readouterr().err.split())

    other = tiny.byte_tokenizer(added=["Fine"])
    other.save_pretrained("other")
    tiny.model(vocab_size=264, max_position_embeddings=2048).save_pretrained("other")
    _, trained = imitate("other", out="other-run")
    call, *answers = sorted(other.decode(tokens) for _, tokens in trained)
    assert '{"name": "add", "arguments": {"a": 1, "b": 2}}' in call
    assert answers == ["Fine.</s>"] * 2
    assert other.encode("Fine.</s>") in [tokens for _, tokens in trained]
    assert TOKENIZED_AGAIN in " ".join(capsys.readouterr().err.split())


def test_a_mix_marks_the_rows_that_its_recipe_holds_out(byte_model, script, capsys, monkeypatch):
    secret = "sk-" + os.urandom(20).hex()
    monkeypatch.setenv("SHOP_API_KEY", secret)
    script(lambda prompt: "a")
    write("sums.jsonl", [{"prompt": f"sum {number}", "answer": "a"} for number in range(20)])
    words = [{"prompt": f"word {text}", "answer": "b"} for text in ("one", "two", secret)]
    write("words.jsonl", words)
    write("test.jsonl", words[:1])
    Path("recipe.toml").write_text(
        f"""
        model = "{byte_model}"
        reward = "exact"
        group_size = 2
        holdout = 4
        inline = true
        tasks.sums.data = "sums.jsonl"
        tasks.words = {{data = "words.jsonl", eval_data = "test.jsonl"}}
        """
    )
    assert main(["rollout", "recipe.toml", "--out", "episodes.jsonl", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["episodes"], result["task/sums/reward"], result["task/words/reward"]) == (
        46,
        1,
        0,
    )
    marked = {json.loads(each["row"])["prompt"] for each in read() if each["held_out"]}

    run = treadle.train("recipe.toml", steps=1, max_tokens=2, algorithm="grpo")
    splits = ("sums", "words", "validation_rows")
    scored = {episode["prompt"] for split in splits for episode in runs.episodes(run, split)}
    assert marked == scored
    assert len(marked) == 5

    assert secret not in Path("episodes.jsonl").read_text()
    assert result["with_masked_secrets"] == 2
    assert sum(not each["contexts"][0]["tokens"] for each in read()) == 2

    assert treadle.rollout("recipe.toml", task="sums", out="one.jsonl")["rows"] == 20
    in_one_task = {
        json.loads(each["row"])["prompt"] for each in read("one.jsonl") if each["held_out"]
    }
    assert in_one_task == marked - {"word one"}
