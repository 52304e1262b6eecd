"""Qwen's models that see, whose images have positions in the plane, against their own forward."""

import json
import statistics
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import transformers
from PIL import Image
from runs import episodes
from torch.optim.optimizer import register_optimizer_step_pre_hook

import treadle
from treadle.lm.model.pretrained import processor_class

pytestmark = pytest.mark.slow

MARKS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
TOWER = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "patch_size": 4}
TOWER |= {"out_hidden_size": 32, "initializer_range": 0.2}
TOWERS = {
    "qwen2_5_vl": TOWER | {"fullatt_block_indexes": [1], "window_size": 16},
    "qwen3_vl": TOWER | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
}


def save(family):
    words = tiny.byte_tokenizer(None, MARKS)
    image, video, start, end = words.convert_tokens_to_ids(MARKS)
    rope = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 1, 1]}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=tiny.SIZES | tiny.TOKENS | {"vocab_size": len(words), "rope_parameters": rope},
        vision_config=TOWERS[family],
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    images = transformers.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=1024)
    template = tiny.SEEING_TEMPLATE.replace("<image>", IMAGE)
    processor = processor_class(config)(images, words, chat_template=template)
    model.save_pretrained(family)
    processor.save_pretrained(family)
    return model, processor


def picture(number):
    """Each has another shape."""
    shape = (8 + 8 * number, 32 - 8 * number, 3)
    return Image.fromarray(np.random.default_rng(number).integers(256, size=shape, dtype=np.uint8))


def stock_logprobs(model, processor, images, tokens):
    text = f"<s>u:{IMAGE}or{IMAGE}?</s><s>a:"
    inputs = processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
    reply = torch.tensor([tokens[:-1]], dtype=torch.long)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], reply], 1)
    inputs["mm_token_type_ids"] = torch.cat([inputs["mm_token_type_ids"], 0 * reply], 1)
    del inputs["attention_mask"]
    logits = model(**inputs, use_cache=False).logits[0, -len(tokens) :]
    return logits.log_softmax(-1)[range(len(tokens)), tokens]


@pytest.mark.parametrize("family", TOWERS)
def test_samples_and_gradient_are_transformers_own(settings, family):
    model, processor = save(family)
    for number in range(3):
        picture(number).save(f"{number}.png")
    rows = [{"prompt": "<image>or<image>?", "images": ["0.png", f"{n}.png"]} for n in (1, 2)]
    Path("pictures.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings |= {"model": family, "data": "pictures.jsonl", "inline": True, "steps": 1}
    settings |= {"algorithm": "grpo", "reward": lambda completion: sum(completion.encode()) % 17}
    applied = []

    def note(optimiser, *_):
        applied.extend(p.grad.flatten().clone() for p in optimiser.param_groups[0]["params"])

    with register_optimizer_step_pre_hook(note):
        run = treadle.train(**settings, train_vision=True, max_grad_norm=1e9)

    loss, done = 0, episodes(run)
    for episode in done:
        (call,) = episode["calls"]
        images = [picture(0), picture(episode["row"] + 1)]
        logprobs = stock_logprobs(model, processor, images, call["tokens"])
        assert logprobs.tolist() == pytest.approx(call["logprobs"], abs=1e-4)
        rewards = [other["reward"] for other in done if other["row"] == episode["row"]]
        advantage = (episode["reward"] - statistics.mean(rewards)) / statistics.stdev(rewards)
        loss -= advantage * logprobs.sum()
    (loss / sum(len(episode["calls"][0]["tokens"]) for episode in done)).backward()
    expected = torch.cat([p.grad.flatten() for p in model.parameters() if p.ndim > 1])
    assert (torch.cat(applied) - expected).norm() < 1e-4 * expected.norm()
    assert (
        treadle.evaluate(run.model_path, data="pictures.jsonl", reward=settings["reward"])["rows"]
        == 2
    )
