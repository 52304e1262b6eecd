"""GRPO steps written plainly with transformers. `gpu.py` runs this, and reads the times."""

import json
import sys
import time
from pathlib import Path

import torch
import transformers

MICRO_BATCH_TOKENS = 8192


def main(settings):
    device = torch.device(settings["device"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model"])
    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(settings["model"], dtype=torch.bfloat16).to(device)
    model.gradient_checkpointing_enable()
    optimiser = torch.optim.AdamW(model.parameters(), settings["lr"], fused=True)
    lines = Path(settings["data"]).read_text().splitlines()
    prompts = [json.loads(line)["prompt"] for line in lines[: settings["prompts_per_step"]]]
    inputs = torch.tensor(tokenizer(prompts)["input_ids"], device=device)
    inputs = inputs.repeat_interleave(settings["group_size"], dim=0)
    length = settings["max_tokens"]

    seconds = []
    for _ in range(settings["steps"]):
        started = time.perf_counter()
        rows = model.eval().generate(inputs, do_sample=True, top_k=0, max_new_tokens=length)
        rewards = torch.rand(len(prompts), settings["group_size"], device=device)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)
        size = max(1, MICRO_BATCH_TOKENS // rows.shape[1])
        for batch, weights in zip(rows.split(size), advantages.flatten().split(size), strict=True):
            logits = model.train()(batch[:, :-1], use_cache=False, logits_to_keep=length).logits
            logprobs = logits.float().log_softmax(-1).gather(2, batch[:, -length:, None])
            (-(weights[:, None, None] * logprobs).sum() / (len(rows) * length)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        # Reading a weight waits for the device.
        next(model.parameters()).flatten()[0].item()
        seconds.append(time.perf_counter() - started)
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
