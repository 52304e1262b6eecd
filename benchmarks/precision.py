"""What rounding to bfloat16 does to a model's log-probabilities, and to small updates."""

import argparse
import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from bfloat16 import quick_bfloat16

import treadle
from treadle.lm.engine import engine as engine_module
from treadle.lm.engine.build import EngineLimits, build_local_engine
from treadle.lm.engine.requests import Request, StopChecker
from treadle.lm.engine.runner import TreeRunner
from treadle.lm.engine.sampling import sample_next_tokens
from treadle.lm.learner.logprob_model import LogprobModel
from treadle.lm.learner.packing import pack_calls
from treadle.lm.model.compute_paths import choose_paths
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import clone, trainable
from treadle.lm.model.parity import check_parity
from treadle.lm.model.rounding import dither
from treadle.lm.trajectory import Call
from treadle.runtime.weights import Weights

ROWS = Path(treadle.__file__).parent / "examples/orders/train.jsonl"
QUESTIONS = ["Why is the sky blue?", "What is 17 times 23? Think step by step."]
UPDATES = (1e-6, 1e-5, 5e-5, 2e-4, 1e-3)
EVERY_NTH_WEIGHT = 61
CPU = torch.device("cpu")


def prompts(tokenizer):
    chats = [json.loads(line)["prompt"] for line in ROWS.read_text().splitlines()[:2]]
    chats += [[{"role": "user", "content": question}] for question in QUESTIONS]
    return [
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        for chat in chats
    ]


def sample_in_bfloat16(model, tokenizer, parity, head, max_tokens):
    """Return calls, and for each the hidden states that the sampler gave to the head."""
    paths = choose_paths(model, parity, Hardware(CPU, torch.bfloat16, float32_head=False))
    stop_checker = StopChecker([tokenizer.eos_token_id], tokenizer.decode)
    engine = build_local_engine(
        model, paths, stop_checker=stop_checker, limits=EngineLimits(10**5, 128, 1024)
    )
    weights = Weights(torch.bfloat16)
    weights.publish(0, trainable(model))
    engine.load(weights.get())
    # The runner then returns hidden states in place of logits.
    assert isinstance(engine.runner, TreeRunner), "this needs a model that runs as a tree"
    engine.runner.model.get_output_embeddings().forward = torch.clone
    states = {}

    def sample_and_note(generations, hidden):
        for generation, row in zip(generations, hidden, strict=True):
            states.setdefault(generation, []).append(row)
        return sample_next_tokens(generations, hidden.float() @ head.T)

    for context in prompts(tokenizer):
        for seed in range(8):
            engine.generate(Request(context, max_tokens, f"{len(context)}/{seed}"))
    with patch.object(engine_module, "sample_next_tokens", sample_and_note):
        while engine.busy:
            engine.step()
    return {
        Call(own.request.context, own.tokens, own.logprobs, own.versions, ""): torch.stack(rows)
        for own, rows in states.items()
    }


@torch.no_grad()
def measure_head(model, tokenizer, max_tokens):
    """Both heads get the same hidden states, so they differ only in the rounding of the logits."""
    parity = check_parity(model)
    head = model.get_output_embeddings().weight.detach()
    with quick_bfloat16():
        states = sample_in_bfloat16(model, tokenizer, parity, head, max_tokens)
        (pack,) = pack_calls(states, 10**6, branching=True)
        rounded = clone(model, lambda parameter: parameter.bfloat16())
        learner = LogprobModel(rounded, parity, Hardware(CPU, torch.bfloat16)).hidden_states(pack)
    exact = LogprobModel(clone(model), parity, Hardware(CPU, torch.float32)).hidden_states(pack)
    sampler = torch.cat([states[call] for call in pack.calls])
    logits = [hidden.float() @ head.T for hidden in (sampler, learner[pack.rows], exact[pack.rows])]

    def logprobs(own, dtype):
        return own.to(dtype).float().log_softmax(-1)[np.arange(len(own)), pack.targets]

    print(f"{len(pack.targets)} tokens. Mean distances of their log-probabilities:")
    true = logprobs(logits[2], torch.float32)
    for dtype in (torch.bfloat16, torch.float32):
        sampled = logprobs(logits[0], dtype)
        learned = logprobs(logits[1], dtype)
        gaps = (sampled - learned).abs()
        errors = (learned - true).abs()
        print(
            f"  logits in {dtype}: logprob_gap {gaps.mean():.4f} (largest {gaps.max():.2f}), "
            f"to the float32 model {errors.mean():.4f} (largest {errors.max():.2f})"
        )


def measure_updates(model):
    """Every weight moves up or down by the same amount, as in AdamW's first step."""
    torch.manual_seed(0)
    start = torch.cat([own.detach().flatten()[::EVERY_NTH_WEIGHT] for own in model.parameters()])
    start = start.bfloat16().float()
    signs = torch.randint(2, start.shape) * 2.0 - 1
    dithered = start.clone()
    dither([dithered])

    print("The rounded change along the true one, and the rest of it, as shares of the true one:")
    for size in UPDATES:
        true = size * signs
        parts = []
        for name, master in (("nearest", start), ("dithered", dithered)):
            change = (master + true).bfloat16().float() - start
            kept = (change * true).mean() / size**2
            noise = (change - kept * true).square().mean().sqrt() / size
            parts.append(f"{name} {kept:6.1%} and {noise:5.2f}")
        print(f"  {size:.0e}: {'; '.join(parts)}")


def measure_real_update(model, tokenizer):
    """One first step of AdamW towards some rows' answers. Only the weights are rounded."""
    calls = []
    for row in map(json.loads, ROWS.read_text().splitlines()[:2]):
        context = tokenizer.apply_chat_template(
            row["prompt"], add_generation_prompt=True, return_dict=False
        )
        answer = [*tokenizer.encode(row["answer"]), tokenizer.eos_token_id]
        calls.append(Call(context, answer, [], [], ""))
    (pack,) = pack_calls(calls, 10**6, branching=True)
    own = clone(model, torch.clone).requires_grad_()
    scorer = LogprobModel(own, check_parity(model), Hardware(CPU, torch.float32))
    before = scorer(pack).mean()
    before.backward()
    starts = [weight.detach() for weight in model.parameters()]
    dithered = [start.clone() for start in starts]
    dither(dithered)

    @torch.no_grad()
    def gain(masters, size, dtype):
        for weight, master in zip(own.parameters(), masters, strict=True):
            weight.copy_(master.add(weight.grad.sign(), alpha=size).to(dtype))
        return scorer(pack).mean() - before

    print("What one real update adds to the mean log-probability of its tokens:")
    for size in UPDATES[:3]:
        print(
            f"  {size:.0e}: float32 {gain(starts, size, torch.float32):.3f}, "
            f"nearest {gain(starts, size, torch.bfloat16):.3f}, "
            f"dithered {gain(dithered, size, torch.bfloat16):.3f}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-tokens", type=int, default=20)
    arguments = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    measure_updates(model)
    measure_real_update(model, tokenizer)
    measure_head(model, tokenizer, arguments.max_tokens)


if __name__ == "__main__":
    main()
