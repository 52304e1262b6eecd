"""Train a few steps with TRL's GRPOTrainer and print their times. `speed.py` runs this in TRL's own environment."""

import json
import re
import sys
import tempfile
import time
from collections import Counter
from itertools import pairwise

import torch
from datasets import load_dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

MICRO_BATCH = 8


def f1(completions, answer, **_):
    def words(text):
        return Counter(re.findall(r"\w+", text.lower()))

    pairs = [(words(messages[0]["content"]), words(text)) for messages, text in zip(completions, answer, strict=True)]
    return [2 * (got & want).total() / max(1, got.total() + want.total()) for got, want in pairs]


class Stopwatch(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_train_begin(self, *_, **__):
        self.times.append(time.perf_counter())

    on_step_end = on_train_begin


def main(settings):
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as out:
        config = GRPOConfig(
            out,
            use_cpu=not torch.cuda.is_available(),
            bf16=settings["dtype"] == "bfloat16",
            model_init_kwargs={"dtype": torch.float32},
            gradient_checkpointing=False,
            per_device_train_batch_size=MICRO_BATCH,
            gradient_accumulation_steps=settings["prompts_per_step"] * settings["group_size"] // MICRO_BATCH,
            num_generations=settings["group_size"],
            max_completion_length=settings["max_tokens"],
            learning_rate=settings["lr"],
            lr_scheduler_type="constant",
            max_steps=settings["steps"],
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = load_dataset("json", data_files=settings["data"], split="train")
        trainer = GRPOTrainer(settings["model"], f1, config, rows, callbacks=[stopwatch])
        trainer.train()
    lengths = [line["completions/mean_length"] for line in trainer.state.log_history if "reward" in line]
    print(json.dumps({"seconds": [end - start for start, end in pairwise(stopwatch.times)], "tokens": lengths}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
