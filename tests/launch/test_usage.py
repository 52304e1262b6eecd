"""A trained model carries how it was prompted and sampled. The reference is plain transformers, without Treadle."""

import json
import os
import shutil
from pathlib import Path

import httpx
import pytest
import tiny
import transformers

import treadle
from treadle.errors import Interrupted
from treadle.launch.serving import serve as serving
from treadle.lm.templates.defaults import with_defaults, without_defaults

pytestmark = pytest.mark.slow

TEMPLATE = tiny.TEMPLATE + "{% if mood is defined %}{{ mood }}{% endif %}\n"
QUESTION = [{"role": "user", "content": "say a"}]
PROMPTING = {"system": "be 1", "chat_template_kwargs": {"mood": "?"}, "stop": ["zz"]}
PROMPT = "<s>s:be 1</s><s>u:say a</s><s>a:?"


@pytest.fixture
def settings(settings):
    """Its base has generation settings that Treadle never uses."""
    tiny.save("base", template=TEMPLATE)
    leftovers = {
        "do_sample": True,
        "top_k": 3,
        "top_p": 0.5,
        "repetition_penalty": 5.0,
        "eos_token_id": [1, 2],
    }
    Path("base/generation_config.json").write_text(json.dumps(leftovers))
    return settings | {"model": "base", "steps": 1, "inline": True, "lr": 1e-3}


def prompt_of(folder, messages=QUESTION, **variables):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, **variables
    )


def generated(folder, messages=QUESTION):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(**inputs)
    return tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def evaluated(model, **settings):
    """The completion that `treadle.evaluate` scores."""
    seen = []

    def keep(completion):
        seen.append(completion)
        return 0

    treadle.evaluate(model, data=[{"prompt": "say a"}], reward=keep, inline=True, **settings)
    return seen[-1]


def served(monkeypatch, model, requests, **settings):
    """The answers of `treadle.serve` to (path, body) pairs. They are asked where its main thread would idle."""
    answers, gateways = [], []

    class Gateway(serving.Gateway):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            gateways.append(self)

    class Client:
        @staticmethod
        def sleep(_):
            with httpx.Client(base_url=f"{gateways[0].url}/v1/") as client:
                answers.extend(
                    client.post(path, json=body).raise_for_status().json()
                    for path, body in requests
                )
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, Interrupted)):
        patch.setattr(serving, "Gateway", Gateway)
        patch.setattr(serving, "time", Client)
        treadle.serve(model, port=0, **settings)
    return answers


def chat(messages=QUESTION, **body):
    return "chat/completions", {"messages": messages, "max_tokens": 6, **body}


def text_of(answer):
    return answer["choices"][0]["message"]["content"]


def tokens_in(text):
    return len(tiny.tokenizer().encode(text))


@pytest.mark.parametrize(
    "system",
    [
        'say "hi" \\n \\',
        "{{ 7 * 7 }} {% endif %} #} {% raw %}",
        "a\r\nb\n{# End of the defaults. #}\n\t\0",
        "\\é 漢 🙂\u2028",
    ],
)
@pytest.mark.parametrize("plain_start", [None, "<s>"])
def test_any_system_prompt_stays_text_in_the_template_and_can_be_taken_out(system, plain_start):
    original = "\n  {{ messages | tojson }}{{ extra | tojson }}\n"
    variables = {"extra": {"list": [None, True, 1.5, system]}}
    template = with_defaults(
        original, system=system, variables=variables, plain_start=plain_start, in_parts=False
    )
    conversation = [*QUESTION, {"role": "assistant", "content": "a"}]

    rendered = tiny.tokenizer(template).apply_chat_template(conversation, tokenize=False)

    spelt_out = [{"role": "system", "content": system}, *conversation]
    assert rendered == tiny.tokenizer(original).apply_chat_template(
        spelt_out, tokenize=False, **variables
    )
    assert without_defaults(template) == original


def test_a_model_behaves_alike_in_its_run_its_exports_transformers_and_the_server(
    settings, monkeypatch
):
    treadle.train(**settings, **PROMPTING)
    treadle.export(treadle.export("run", "first"), "second")
    scored = evaluated("run")
    assert scored != evaluated("second", system="")

    for folder in ("run/model", "second"):
        assert prompt_of(folder) == PROMPT
        assert generated(folder) == evaluated(folder) == scored
        config = json.loads(Path(folder, "generation_config.json").read_text())
        assert config["eos_token_id"] == [1, 2]
        assert not config.keys() & {
            "top_k",
            "top_p",
            "repetition_penalty",
        }
    assert (
        Path("second/chat_template.jinja").read_text()
        == Path("run/model/chat_template.jinja").read_text()
    )
    with_own_system = [{"role": "system", "content": "x"}, *QUESTION]
    assert prompt_of("second", with_own_system, mood=".") == "<s>s:x</s><s>u:say a</s><s>a:."

    requests = [
        chat(),
        ("messages", {"messages": QUESTION, "max_tokens": 6}),
        ("responses", {"input": "say a", "max_output_tokens": 6}),
        chat(with_own_system),
        ("messages", {"messages": QUESTION, "max_tokens": 6, "system": "x"}),
        ("responses", {"input": "say a", "max_output_tokens": 6, "instructions": "x"}),
        chat(temperature=2, top_k=1),
        *[chat(temperature=2)] * 4,
    ]
    answers = served(monkeypatch, "second", requests)
    assert text_of(answers[0]) == answers[1]["content"][0]["text"] == scored
    assert answers[2]["output"][0]["content"][0]["text"] == scored
    lengths = [
        answer["usage"].get("prompt_tokens") or answer["usage"]["input_tokens"]
        for answer in answers[:6]
    ]
    assert lengths == [tokens_in(PROMPT)] * 3 + [tokens_in(PROMPT.replace("be 1", "x"))] * 3
    assert text_of(answers[6]) == scored
    assert len(set(map(text_of, answers[7:]))) > 1


def test_the_scored_sampling_and_stop_strings_are_carried(settings, monkeypatch):
    whole = generated(treadle.train(**settings | {"lr": 0, "out": "unstopped"}).model_path)
    sampling = {"temperature": 1.5, "top_k": 1}  # which is greedy only if top_k is heeded
    treadle.train(**settings | {"lr": 0}, stop=whole[2], eval=sampling)
    treadle.export("run", "exported")

    config = transformers.GenerationConfig.from_pretrained("exported")
    assert (config.do_sample, config.temperature, config.top_k, config.top_p) == (True, 1.5, 1, 1.0)
    stopped = whole.partition(whole[2])[0]
    assert evaluated("exported") == stopped
    assert list(map(text_of, served(monkeypatch, "exported", [chat(), chat(stop="never")]))) == [
        stopped,
        whole,
    ]


def test_a_reply_is_as_long_as_a_scored_one_unless_the_client_or_the_server_says_otherwise(
    settings, monkeypatch
):
    treadle.train(**settings | {"max_tokens": 3})
    requests = [
        chat(max_tokens=None),
        chat(max_tokens=5, temperature=1, top_k=-1),
        chat(max_tokens=5),
    ]

    def lengths(**limit):
        usual, _, longer = served(monkeypatch, "run", requests, **limit)
        return usual["usage"]["completion_tokens"], longer["usage"]["completion_tokens"]

    assert lengths() == (3, 5)
    assert lengths(max_tokens=4) == (4, 4)


def test_a_model_that_transformers_saved_again_keeps_its_system_prompt(settings):
    treadle.train(**settings, **PROMPTING)
    for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
        kind.from_pretrained("run/model").save_pretrained("saved")
    assert evaluated("saved", max_tokens=6) == evaluated("run")
    treadle.train(**settings | {"model": "saved", "out": "unchanged", "lr": 0, "steps": 1})
    assert evaluated("unchanged/model") == evaluated("run")
    treadle.train(**settings | {"model": "saved", "out": "further"}, plain_text=True)
    conversation = [*QUESTION, {"role": "assistant", "content": "a"}, *QUESTION]
    assert prompt_of(treadle.export("further", "exported"), conversation).startswith(
        "<s>s:be 1</s><s>u:"
    )


@pytest.mark.parametrize(
    ("last_system", "carried"), [("be 1", PROMPT), ("be 2", "<s>u:say a</s><s>a:?")]
)
def test_what_all_rows_share_is_carried(settings, capsys, last_system, carried):
    rows = [
        {"prompt": [{"role": "system", "content": "be 1"}, *QUESTION]},
        {"prompt": [{"role": "user", "content": "say b"}], "system": last_system},
    ]
    rows = [row | {"chat_template_kwargs": {"mood": "?"}} for row in rows]
    treadle.train(**settings | {"data": rows})
    treadle.resume("run", steps=2)
    assert prompt_of("run/model") == carried
    assert "changed" not in capsys.readouterr().err


@pytest.mark.parametrize("template", [TEMPLATE, None])
def test_a_model_trained_on_plain_text_gets_plain_text(settings, monkeypatch, template):
    tiny.save("plain", template=template)
    treadle.train(**settings | {"model": "plain"}, system="be 1", plain_text=bool(template))
    treadle.export("run", "exported")
    assert prompt_of("exported") == "be 1\n\nsay a"
    usual, other = served(
        monkeypatch, "exported", [chat(), chat([{"role": "system", "content": "x"}, *QUESTION])]
    )
    assert text_of(usual) == generated("exported") == evaluated("run")
    assert other["usage"]["prompt_tokens"] == tokens_in("x\n\nsay a")


def test_training_further_keeps_what_it_does_not_set(settings):
    treadle.train(**settings, **PROMPTING, lora_rank=2, eval={"temperature": 0.5})
    treadle.export("run", "adapter", adapter=True)
    treadle.train(**settings | {"model": "adapter", "out": "kept"})
    treadle.train(
        **settings | {"model": "run", "out": "cleared"}, system="", chat_template_kwargs={}
    )
    treadle.resume("cleared", steps=2)

    assert prompt_of("adapter") == prompt_of("kept/adapter") == prompt_of("kept/model") == PROMPT
    assert transformers.GenerationConfig.from_pretrained("kept/model").temperature == 0.5
    assert prompt_of("cleared/model") == prompt_of("base")
    assert "be 1" in str(treadle.check(**settings | {"model": "adapter"}))


def test_a_stage_takes_over_from_the_one_before_also_after_a_resume(settings):
    stages = [PROMPTING | {"name": "first"}, {"name": "second"}]
    treadle.train(**settings, stages=stages, on_step=lambda _: True)
    treadle.resume("run")
    assert prompt_of("run/model") == PROMPT


def test_each_policy_carries_its_own(settings):
    def task(episode, row):
        return sum(
            len(episode.role(name).chat("say a").text) for name in ("default", "own", "fresh")
        )

    treadle.train(**settings | {"out": "start"}, system="be 1")
    policies = {"own": {"system": "be 2"}, "fresh": {"model": "base"}}
    treadle.train(**settings | {"model": "start", "reward": None}, task=task, policies=policies)
    assert prompt_of("run/model/default").startswith("<s>s:be 1</s><s>u:")
    assert prompt_of(treadle.export("run/model/own", "exported")).startswith("<s>s:be 2</s><s>u:")
    assert prompt_of("run/model/fresh") == prompt_of("base")


def test_a_run_without_usage_files_brings_its_recipes(settings, monkeypatch):
    treadle.train(**settings, **PROMPTING)
    treadle.train(**settings | {"model": "run", "out": "later"}, system="")
    for run in ("run", "later"):  # as format 1 first wrote them
        Path(run, "model/treadle_config.json").unlink()
        for name in ("chat_template.jinja", "generation_config.json"):
            shutil.copy(Path("base", name), Path(run, "model"))
    recipe = Path("later/recipe.toml")
    recipe.write_text(recipe.read_text().replace('system = ""\n', ""))

    assert prompt_of(treadle.export("run", "exported")) == PROMPT
    assert (
        text_of(*served(monkeypatch, "run", [chat()])) == generated("exported") == evaluated("run")
    )
    treadle.resume("later", steps=2)
    assert "be 1" not in prompt_of("later/model")


def test_a_merge_keeps_the_usages_and_says_where_they_conflict(settings, capsys):
    treadle.train(**settings | {"out": "a"}, stop=["zz"], chat_template_kwargs={"mood": "?"})
    treadle.train(**settings | {"out": "b"}, stop=["zz"], system="be 1")
    treadle.train(**settings | {"out": "c"}, stop=["zz"], system="be 2", eval={"temperature": 0.5})
    capsys.readouterr()

    treadle.merge(["a", "b", "c"], "merged")

    said = capsys.readouterr().err
    assert "system: a has none; b has 'be 1'; c has 'be 2'. The merge has that of b." in said
    assert "their sampling" in said
    assert "stop" not in said
    assert prompt_of("merged") == PROMPT
    assert generated("merged") == evaluated("merged")
    assert "be 2" in Path("merged/merge.json").read_text()


def test_a_model_that_sees_keeps_its_system_prompt_and_processor_settings(settings):
    tiny.save_seeing("seeing")
    treadle.train(
        **settings | {"model": "seeing"},
        system="be 1",
        processor_kwargs={"do_image_splitting": True},
    )
    treadle.merge(["run", treadle.export("run", "exported")], "merged")
    question = [{"role": "user", "content": [{"type": "text", "text": "say a"}]}]
    for folder in ("exported", "merged"):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        assert processor.apply_chat_template(question) == "<s>s:be 1</s><s>u:say a</s>"
        assert processor.image_processor.do_image_splitting


def test_a_model_from_the_hubs_cache_brings_its_usage(settings, monkeypatch):
    treadle.train(**settings, **PROMPTING)
    cache = Path("hub/models--someone--model").resolve()
    shutil.copytree("run/model", cache / "snapshots" / ("a" * 40))
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert evaluated("someone/model") == evaluated("run") != evaluated("someone/model", system="")


def test_a_damaged_usage_file_is_named(settings):
    Path("base/treadle_config.json").write_text('{"temperature": "warm"}')
    with pytest.raises(treadle.UserError, match=r"treadle_config\.json: temperature"):
        treadle.export("base", "exported")


def test_exports_and_merges_are_ordinary_files(settings):
    before = os.umask(0o027)
    try:
        treadle.train(**settings)
        treadle.merge(["run", treadle.export("run", "exported")], "merged")
    finally:
        os.umask(before)
    for folder in map(Path, ("exported", "merged")):
        assert folder.stat().st_mode & 0o777 == 0o750
        assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o640}
