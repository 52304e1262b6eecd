"""Whole training steps on the fake GPU, under the limits that a memory plan has chosen."""

import random
import tempfile
from pathlib import Path
from unittest.mock import patch

import tiny
import torch
import transformers
from fake_gpu import DEVICE, fake_gpu
from popular_models import PROMPT_TOKENS
from torch._subclasses.fake_tensor import FakeTensor

from treadle.config.recipe import AllLearnerSettings
from treadle.lm.engine.build import build_local_engine
from treadle.lm.engine.requests import Request, Sampling, StopChecker
from treadle.lm.learner.build import build_learner
from treadle.lm.model import saving
from treadle.lm.model.adapters import with_new_adapter
from treadle.lm.model.compute_paths import choose_paths
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import vision_modules
from treadle.lm.model.parity import check_parity
from treadle.runtime.storage import shards
from treadle.runtime.weights import Weights


def fake_model(needs):
    files, rank = needs.files, needs.learner.lora_rank
    dtype = torch.bfloat16 if rank else torch.float32
    model = files.skeleton().to(dtype).to_empty(device=DEVICE).eval()
    if files.bits:
        tiny.quantise_model(model, files.bits)
    if rank:
        with DEVICE:
            return with_new_adapter(model, needs.learner, seed=0)
    for module in vision_modules(model).values():
        for weight in module.requires_grad_(False).parameters():
            weight.data = weight.data.bfloat16()
    return model


def fake_engine(model, limits, parity=None):
    parity = parity or check_parity(model)
    paths = choose_paths(model, parity, Hardware(DEVICE, torch.bfloat16))
    return build_local_engine(model, paths, stop_checker=StopChecker((), str), limits=limits)


def sample(engine, plan):
    """Fill a pass with prompts, and decode as many rows as may run."""
    rng = random.Random(0)
    prompts = [
        rng.choices(range(1000), k=min(PROMPT_TOKENS, plan.prefill_tokens))
        for _ in range(plan.prefill_tokens // PROMPT_TOKENS + 1)
    ]
    requests = [
        Request(prompts[number % len(prompts)], 5, number, Sampling(candidates=0))
        for number in range(plan.max_running)
    ]
    tiny.finish(engine, requests)


def batches(plan):
    """Return one group for the largest pack that keeps its activations, and one for the largest."""
    rng = random.Random(0)
    longest = plan.needs.longest

    def group_of(tokens):
        prompt = rng.choices(range(1000), k=min(PROMPT_TOKENS, tokens // 2))
        full, rest = divmod(tokens - len(prompt), longest - len(prompt))
        lengths = [longest - len(prompt)] * full + [rest] * (rest > 0) + [1]
        calls = [tiny.call(prompt, rng.choices(range(1000), k=n), [-3.0] * n) for n in lengths]
        return [tiny.group((rng.random(), [call]) for call in calls)]

    largest = max(plan.pack_tokens, longest)
    return [group_of(max(64, min(plan.activation_tokens, largest))), group_of(largest)]


def peaks_of_two_steps(plan):
    """Return the most bytes on the device in each part of a run, and in main memory."""
    needs, peaks = plan.needs, {}
    with fake_gpu() as meter, tempfile.TemporaryDirectory() as folder:
        model = fake_model(needs)
        # A real run never holds the model unquantised.
        meter.take_peak()
        parity = check_parity(model)
        engine = fake_engine(model, plan.engine_limits(None), parity)
        learner = build_learner(
            model,
            tiny.tokenizer(),
            AllLearnerSettings(algorithm="grpo", lr=1e-3, lora_rank=needs.learner.lora_rank),
            parity=parity,
            hardware=Hardware(DEVICE, torch.bfloat16),
            total_steps=2,
            max_tokens=needs.longest,
            pack_tokens=plan.pack_tokens,
            activation_tokens=plan.activation_tokens,
            moments_on_host=plan.moments_on_host,
        )
        weights = Weights(torch.bfloat16)
        with patch.object(FakeTensor, "item", lambda _: 1.0):
            for step, groups in enumerate(batches(plan), 1):
                learner.update(groups, step)
                weights.share(step, learner.sampling_weights())
                engine.load(weights.get())
        peaks["learning"] = meter.take_peak()

        # Gradients and moments exist by now.
        sample(engine, plan)
        engine.sleep()
        peaks["sampling"] = meter.take_peak()

        def write(tensors, path, *_, **__):
            # safetensors holds all of a file's tensors in main memory.
            _ = [tensor.to("cpu", copy=True) for tensor in tensors.values()]
            Path(path).touch()

        with (
            patch.object(shards, "save_file", write),
            patch.object(transformers.modeling_utils, "safe_save_file", write),
            patch.object(saving, "_write_index", lambda *_: None),
        ):
            learner.save(Path(folder))
            learner.exports()["model"](Path(folder, "model"))
        peaks["saving"] = meter.take_peak()
        peaks["host"] = meter.take_peak("cpu")
    return peaks
