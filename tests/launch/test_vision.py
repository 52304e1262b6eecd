"""A tiny model that sees, against transformers' own processor and forward."""

import io
import json
import sqlite3
import statistics
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import anthropic
import datasets
import numpy as np
import openai
import pytest
import tiny
import torch
import transformers
from PIL import Image
from runs import episodes
from scripted import Engine, play
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers.models.idefics3.modeling_idefics3 import Idefics3Model, Idefics3VisionTransformer

import treadle
from treadle.config.recipe import EvalRecipe
from treadle.domains.language.build import ModelPlan
from treadle.lm.rollout.sampler import EngineSampler
from treadle.lm.settings import PromptSettings
from treadle.runtime.weights import Weights
from treadle.tasks.chat import ChatRequest
from treadle.tasks.images import image_source, open_image
from treadle.tasks.rewards.drawing import svg

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return tiny.save_seeing(tmp_path_factory.mktemp("seeing"))


def noise(seed):
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(20, 30, 3), dtype=np.uint8)
    )


@pytest.fixture
def sight(settings, seeing):
    """The rows differ only in their images, which lie beside their file."""
    Path("data").mkdir()
    for seed in range(3):
        noise(seed).save(f"data/{seed}.png")
    rows = [{"prompt": "<image>or<image>?", "images": ["0.png", f"{seed}.png"]} for seed in (1, 2)]
    Path("data/rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return settings | {
        "model": seeing,
        "data": "data/rows.jsonl",
        "reward": spread,
        "inline": True,
        "steps": 1,
    }


def spread(completion):
    return sum(completion.encode()) % 17


def stock_logprobs(model, processor, text, images, tokens):
    inputs = processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
    ids = torch.cat([inputs["input_ids"], torch.tensor([tokens[:-1]], dtype=torch.long)], 1)
    vectors = model.get_input_embeddings()(ids)
    features = torch.cat(
        model.get_image_features(
            inputs["pixel_values"], inputs["pixel_attention_mask"]
        ).pooler_output
    )
    vectors[0, (inputs["input_ids"][0] == model.config.image_token_id).nonzero()[:, 0]] = features
    logits = model(inputs_embeds=vectors).logits[0, -len(tokens) :]
    torch.testing.assert_close(logits[0], model(**inputs).logits[0, -1], atol=1e-4, rtol=0)
    return logits.log_softmax(-1)[range(len(tokens)), tokens]


def stock(folder, **options):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    return model, transformers.AutoProcessor.from_pretrained(folder, **options)


@pytest.mark.parametrize(("train_vision", "passes"), [(False, 1), (True, 2)])
def test_samples_and_gradient_are_transformers_own_and_images_are_encoded_once(
    sight, monkeypatch, train_vision, passes
):
    options, applied, encoded, forward = (
        {"do_image_splitting": True},
        [],
        [],
        Idefics3VisionTransformer.forward,
    )
    monkeypatch.setattr(
        Idefics3VisionTransformer, "forward", lambda *a, **k: encoded.append(1) or forward(*a, **k)
    )

    def note(optimiser, *_):
        applied.extend(p.grad.flatten().clone() for p in optimiser.param_groups[0]["params"])

    sight["algorithm"] = "grpo"  # whose formulas the expected gradient follows
    with register_optimizer_step_pre_hook(note):
        run = treadle.train(
            **sight, train_vision=train_vision, max_grad_norm=1e9, processor_kwargs=options
        )
    assert (
        len(encoded) == 2 + 3 * passes
    )  # the start-up check, and three images by the sampler and perhaps the learner
    (model, processor), loss, done = stock(sight["model"], **options), 0, episodes(run)
    for episode in done:
        (call,), rewards = (
            episode["calls"],
            [own["reward"] for own in done if own["row"] == episode["row"]],
        )
        images = [noise(0), noise(episode["row"] + 1)]
        logprobs = stock_logprobs(
            model, processor, "<s>u:<image>or<image>?</s><s>a:", images, call["tokens"]
        )
        assert logprobs.tolist() == pytest.approx(call["logprobs"], abs=1e-4)
        loss -= (
            logprobs.sum()
            * (episode["reward"] - statistics.mean(rewards))
            / (statistics.stdev(rewards) + 1e-6)
        )
    (loss / sum(len(episode["calls"][0]["tokens"]) for episode in done)).backward()
    trained = [
        p
        for name, p in model.named_parameters()
        if train_vision or "text_model" in name or "lm_head" in name
    ]
    expected = torch.cat([p.grad.flatten() for p in trained if p.ndim > 1])
    assert (torch.cat(applied) - expected).norm() < 1e-4 * expected.norm()
    assert run.metrics[0]["logprob_gap"] < 1e-4
    after, processor = stock(run.model_path)
    assert processor.image_processor.do_image_splitting
    towers = zip(
        model.model.vision_model.parameters(), after.model.vision_model.parameters(), strict=True
    )
    assert all(torch.equal(*pair) for pair in towers) != train_vision
    with sqlite3.connect("run/episodes.db") as database:
        stored = dict(database.execute("SELECT digest, url FROM images"))
    assert len(stored) == 3
    assert open_image(stored[done[0]["calls"][0]["images"][0]]).tobytes() == noise(0).tobytes()


@pytest.mark.parametrize(
    "more", [{"dtype": "bfloat16"}, {"lora_rank": 8, "kl_coef": 0.01, "lr": 1e-2}]
)
def test_it_learns_what_only_the_image_tells(sight, more):
    def reward(completion, answer):
        return sum((byte < 80) == answer for byte in completion.encode()) / max(
            1, len(completion.encode())
        )

    rows = [
        {"prompt": "so?", "image": Image.new("RGB", (9, 9), c), "answer": c == "red"}
        for c in ("red", "blue")
    ]
    sight |= {
        "data": datasets.Dataset.from_list(rows * 4),
        "reward": reward,
        "steps": 25,
        "prompts_per_step": 8,
        "max_tokens": 1,
    }
    run = treadle.train(**sight | {"lr": 3e-3} | more)
    assert statistics.mean(line["reward"] for line in run.metrics[-3:]) > 0.8
    assert not [warning for warning in run.warnings if "disagree" in warning]
    assert treadle.evaluate(run, data=rows, reward=reward)["reward"] == 1


def test_images_come_through_each_api_and_a_later_turn_shares_their_tokens(sight):
    url = image_source(noise(0))

    def task(episode, row):
        keys = {"api_key": episode.api_key, "max_retries": 0}
        client, text = (
            openai.OpenAI(base_url=episode.base_url, **keys),
            {"type": "text", "text": "what"},
        )
        first = [
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, text]}
        ]
        client.chat.completions.create(model="m", messages=first)
        parts = [{"type": "input_image", "image_url": url}, text | {"type": "input_text"}]
        client.responses.create(model="m", input=[{"role": "user", "content": parts}])
        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        anthropic.Anthropic(base_url=episode.base_url.removesuffix("/v1"), **keys).messages.create(
            model="m",
            max_tokens=6,
            messages=[{"role": "user", "content": [{"type": "image", "source": source}, text]}],
        )
        with pytest.raises(openai.BadRequestError, match="must start with data:"):
            part = {"type": "image_url", "image_url": {"url": row["images"][0]}}
            client.chat.completions.create(
                model="m", messages=[{"role": "user", "content": [part]}]
            )
        more = {"role": "user", "content": [{"type": "image", "path": row["images"][1]}]}
        return sum(episode.chat([*episode.replies[0].messages, more]).text.encode())

    run = treadle.train(
        **sight | {"reward": [], "task": task, "inline": False, "group_size": 2, "processes": 1}
    )
    assert run.metrics[0]["logprob_gap"] < 1e-4
    assert run.metrics[0]["grad_norm"]
    assert not run.metrics[0]["excluded"]
    *apis, later = (call["context"] for call in episodes(run)[0]["calls"])
    assert apis[0] == apis[1] == apis[2] == later[: len(apis[0])]
    assert [len({token for token in own if token < 0}) for own in (apis[0], later)] == [4, 8]


def test_a_tool_s_image_is_seen_or_else_named(seeing, byte_model):
    def look():
        """Take a picture."""
        return ["here <image>", noise(0)]

    async def task(episode, row):
        return len((await episode.run("go", tools=[look])).text)

    for model, places in ((seeing, 4), (byte_model, 0)):
        renderer = ModelPlan(EvalRecipe(model=model), {}, print).renderer
        tokenizer = SimpleNamespace(encode=renderer.tokenizer.encode, decode=renderer.decode)
        replies = ['<tool_call>{"name": "look", "arguments": {}}</tool_call>', "ok"]
        weights = Weights(torch.float32)
        weights.publish(0, {})
        scripted = EngineSampler(Engine(tokenizer, replies), weights, renderer, PromptSettings())
        scripted.refresh_weights()
        episode = play(scripted, task=task, inline=True)
        assert episode.reward == 2
        assert sum(token < 0 for token in episode.calls[1].context) == places
        assert ("[image]" in scripted.engine.contexts[1]) == (not places)


def test_a_url_is_fetched_only_from_a_host_that_is_allowed(sight):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=Path.cwd())) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def rows(path):
            return [{"prompt": "so", "image": f"http://127.0.0.1:{server.server_port}/{path}"}]

        with pytest.raises(
            treadle.UserError, match=r"row 1: .*127\.0\.0\.1, which is not among image_hosts"
        ):
            treadle.check(**sight | {"data": rows("data/0.png")})
        assert not asked
        assert treadle.check(**sight | {"data": rows("data/0.png"), "image_hosts": "127.0.0.1"})[
            "prompt_tokens"
        ]
        with pytest.raises(treadle.UserError, match="cannot be fetched"):  # a folder redirects
            treadle.check(**sight | {"data": rows("data"), "image_hosts": "127.0.0.1"})
        assert set(asked) == {"/data/0.png", "/data"}
        asked.clear()

        renderer = ModelPlan(
            EvalRecipe(model=sight["model"], image_hosts="127.0.0.1"), {}, print
        ).renderer
        chat = ChatRequest(
            [{"role": "user", "content": "\ufffc", "images": [rows("data/0.png")[0]["image"]]}]
        )
        first = renderer.render(chat)
        noise(7).save("data/0.png")
        assert renderer.render(chat, [first]).images == first.images != renderer.render(chat).images
        Path("data/0.png").unlink()
        for _ in range(3):
            with pytest.raises(ValueError, match="cannot be fetched"):
                renderer.render(chat)
        assert len(asked) == 3
        server.shutdown()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:200]), "is damaged"),
        (lambda path: path.write_text("<html>"), "is damaged, or not one of PNG"),
        (lambda path: Image.new("1", (9000, 9000)).save(path), "is 9000 by 9000, over the limit"),
        (lambda path: path.write_bytes(bytes(2**25)), "is over the limit of 20 MB"),
        (Path.unlink, ".*2.png cannot be read"),
    ],
)
def test_a_bad_image_names_its_row(sight, spoil, message):
    spoil(Path("data/2.png"))
    with pytest.raises(treadle.UserError, match=f"rows.jsonl, line 2: the image {message}"):
        treadle.train(**sight)


def test_an_image_is_read_as_a_viewer_shows_it():
    exif, turned, deep = Image.Exif(), io.BytesIO(), io.BytesIO()
    exif[0x0112] = 6  # a phone held upright
    noise(0).save(turned, "PNG", exif=exif)
    assert (
        open_image(image_source(turned.getvalue())).tobytes()
        == noise(0).rotate(-90, expand=True).tobytes()
    )
    assert open_image(image_source(Image.new("RGBA", (1, 1)))).getpixel((0, 0)) == (255, 255, 255)
    Image.new("I;16", (1, 1), 257 * 100).save(deep, "PNG")
    assert open_image(image_source({"bytes": deep.getvalue(), "path": None})).getpixel((0, 0)) == (
        100,
        100,
        100,
    )


def test_a_model_that_does_more_with_an_image_is_refused(sight, monkeypatch):
    merge = Idefics3Model.inputs_merger
    monkeypatch.setattr(Idefics3Model, "inputs_merger", lambda *a, **k: merge(*a, **k).roll(1, 1))
    with pytest.raises(
        treadle.UserError, match="not supported, because it does more with an image"
    ):
        treadle.train(**sight)


def test_a_text_model_ignores_an_image_column_unless_it_is_named(sight, byte_model):
    assert "<image>or" in treadle.check(**sight | {"model": byte_model})["prompt"]
    with pytest.raises(
        treadle.UserError, match=r"line 1: the prompt has an image, and this model is used for text"
    ):
        treadle.check(**sight | {"model": byte_model, "image_column": "images"})


def test_the_svg_reward_is_the_overlap_of_ink():
    def boxes(x, width=50, head='viewBox="0 0 100 100"'):
        return f'<svg {head}><rect x="{x}" width="{width}" height="100"/></svg>'

    target = Image.new("RGB", (128, 128), "white")
    target.paste("black", (0, 0, 64, 128))
    target.save("target.png")
    huge = 'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 100 100" width="9e9" height="1"'
    assert svg(f"Here:\n```svg\n{boxes(0, head=huge)}\n```", image="target.png") == pytest.approx(1)
    assert svg(boxes(25), boxes(0)) == pytest.approx(1 / 3)
    assert svg(boxes(0, 100), boxes(0)) == pytest.approx(1 / 2)
    linked = '<svg viewBox="0 0 100 100"><defs><rect id="a" width="50" height="100"/></defs><use xlink:href="#a"/></svg>'
    for same in (
        f"Use an <svg> tag: {boxes(0)}",
        f'<svg viewBox="0 0 100 100">{boxes(0)}</svg>',
        linked,
    ):
        assert svg(same, images=["target.png"]) == svg(boxes(0), same) == pytest.approx(1)
    with pytest.raises(ValueError, match="blank"):
        svg("<svg></svg>", "<svg></svg>")
    copying = f'<svg viewBox="0 0 128 128"><image href="{Path.cwd()}/target.png" width="128" height="128"/></svg>'
    for worthless in ("no", "<svg><rect</svg>", "<svg></svg>", boxes(50), copying):
        assert svg(worthless, image=target) == 0
