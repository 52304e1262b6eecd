"""Model cards, as a Markdown parser and the Hub's client read them."""

import re
import shutil
import tomllib
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from runs import episodes

import treadle
from treadle.algorithms.statistics import interval
from treadle.domains.language.model_card import LanguageCard
from treadle.domains.model_card import without_folder

pytestmark = pytest.mark.slow

KEY = "q7Zr2mWx91LbT4vc"
SYSTEM = "/say ```\n````\n---\n# <script>x</script> [a](http://b)"
DATA = "<b>_a_ | [b](c) `d`.jsonl"


class Card:
    def __init__(self, folder):
        parsed = ModelCard.load(Path(folder, "README.md"))
        self.source = parsed.content
        self.front_matter = parsed.data.to_dict()
        tokens = MarkdownIt("commonmark").enable("table").parse(parsed.text)
        self.code = {token.info: token.content for token in tokens if token.type == "fence"}
        inline = [token.children for token in tokens if token.type == "inline"]
        self.kinds = {part.type for parts in inline for part in parts}
        self.text = "\n".join("".join(part.content for part in parts) for parts in inline)


def shown(figure):
    low, high = figure["interval"]
    return f"{figure['mean']:.3f} ({low:.3f} to {high:.3f})"


def test_a_card_tells_of_its_runs_and_gives_nothing_away(settings, tmp_path, capsys, monkeypatch):
    Path("reward.py").write_text(
        Path("reward.py").read_text().replace("(completion):", "(completion, api_key, home, n):")
    )
    options = {"digits": {"api_key": KEY, "home": f"in {tmp_path}", "n": 3}}
    shared = settings | {"reward_options": options, "inline": True, "system": SYSTEM}
    shutil.copy("rows.jsonl", DATA)
    treadle.train(**shared | {"out": "first", "data": DATA, "steps": 1})
    treadle.train(
        **shared | {"model": "first"}, eval_data="held-out.jsonl", lora_rank=2, stop=["9", "'''"]
    )
    treadle.export("run", "merged", dtype="bfloat16")
    card = Card("merged")

    verdict = treadle.Run(Path("run")).verdict
    assert verdict["message"] in card.text
    for label, key in [("Before training", "before"), ("After training", "after")]:
        assert f"{label}\n{shown(verdict[key])}" in card.text
    scoring = {key: shared[key] for key in ("reward", "reward_options", "inline")}
    own = treadle.evaluate("merged", data="held-out.jsonl", **scoring)
    figure = shown({"mean": own["reward"], "interval": own["intervals"]["reward"]})
    assert f"\n{figure}\nData" in card.text
    assert f"The run first learned from {DATA}. Rows: 8 for training." in card.text
    assert "rows.jsonl, and was scored on held-out.jsonl. Rows: 8 for training, 8 for" in card.text

    recipe = tomllib.loads(card.code["toml"])
    assert (recipe["system"], recipe["lr"], recipe["lora_rank"]) == (SYSTEM, 1e-2, 2)
    assert (recipe["reward"], recipe["reward_options"]["digits"]["n"]) == (["reward.py:digits"], 3)
    assert card.kinds == {"text"}
    for private in (KEY, str(tmp_path), str(Path(settings["model"]).parent), "say a"):
        assert private not in card.source + card.text
    assert card.front_matter == {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["treadle"],
    }

    # The examples run. An adapter's names its base without the folder that it is in.
    treadle.export("run", "exact")
    treadle.export("run", "adapter", adapter=True)
    shutil.copytree("first/model", "adapter/model")
    assert "exactly the weights of the run's model" in Card("adapter").text
    assert Card("adapter").front_matter["library_name"] == "peft"
    replies = []
    for folder in ("exact", "adapter"):
        example = Card(folder).code["python"]
        capsys.readouterr()
        with monkeypatch.context() as inside:
            inside.chdir(folder)
            exec(example, {})
        replies.append(capsys.readouterr().out)
    assert replies[0] == replies[1] != "\n"


def test_a_base_on_the_hub_is_in_the_front_matter():
    card = LanguageCard("owner/tuned", "owner/base-1.5", None, "float32", True, False, None, False)
    card.write(Path(), "tuned")
    assert Card(".").front_matter["base_model"] == "owner/base-1.5"
    assert "its data, recipe and scores are not known" in Card(".").text
    assert without_folder("https://me:word@host/a/rows.csv?key=1") == "rows.csv"
    assert without_folder("https://me:word@host") == "host"


def test_a_policy_has_a_card_in_a_folder_of_its_own():
    sizes = {"steps": 1, "num_envs": 2, "rollout_steps": 16, "hidden": [8], "eval_episodes": 4}
    run = treadle.train(env="CartPole-v1", out="run", gamma=0.9, **sizes)
    graph = treadle.export("run", "policy")
    card = Card("policy")
    assert card.front_matter["library_name"] == "onnx"
    assert tomllib.loads(card.code["toml"])["gamma"] == 0.9
    assert "Its environment is CartPole-v1." in card.text
    assert card.code["text"].startswith(f"{graph.name}\n  input ")

    step = int(re.search(r"policy of step (\d+)", card.text)[1])
    returns = [episode["reward"] for episode in episodes("run", "eval") if episode["step"] == step]
    (line,) = [line for line in run.metrics if line["step"] == step]
    assert shown({"mean": line["eval_reward"], "interval": interval(returns)}) in card.text

    Path("project").mkdir()
    Path("project/README.md").write_text("mine")
    treadle.export("run", "project")
    assert Path("project/README.md").read_text() == "mine"
    with pytest.raises(treadle.UserError, match="exported as ONNX"):
        treadle.export("run", "other", format="gguf")
