"""Train with TRL's GRPOTrainer and print its times. Other benchmarks run this in TRL's own environment."""

import json
import random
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

MICRO_BATCH, EVAL_BATCH = 8, 50


def f1(completions, answer, **_):
    def words(text):
        return Counter(re.findall(r"\w+", text.lower()))

    pairs = [
        (words(messages[0]["content"]), words(text))
        for messages, text in zip(completions, answer, strict=True)
    ]
    return [2 * (got & want).total() / max(1, got.total() + want.total()) for got, want in pairs]


def noise(completions, **_):
    return [random.random() for _ in completions]


class Stopwatch(TrainerCallback):
    def __init__(self):
        self.times = []

    def on_train_begin(self, *_, **__):
        self.times.append(time.perf_counter())

    on_step_end = on_train_begin


class Examiner(TrainerCallback):
    """Scores the held-out rows greedily, and ends the run at the goal or the deadline."""

    def __init__(self, settings):
        self._settings, self.scores = settings, []

    def on_step_end(self, args, state, control, model, processing_class, **_):
        until, is_late = self._settings["until"], time.time() > self._settings["until"]["deadline"]
        if state.global_step % until["eval_every"] and not is_late:
            return
        rows = load_dataset("json", data_files=self._settings["eval_data"], split="train")
        right = sum(self._right(model, processing_class, batch) for batch in rows.iter(EVAL_BATCH))
        self.scores.append([state.global_step, right / len(rows), time.time()])
        print(self.scores[-1], file=sys.stderr, flush=True)
        control.should_training_stop = is_late or right / len(rows) >= until["goal"]

    def _right(self, model, tokenizer, batch):
        inputs = tokenizer.apply_chat_template(
            batch["prompt"],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
            tokenizer_kwargs={"padding_side": "left"},
        ).to(model.device)
        with (
            torch.no_grad(),
            torch.autocast(model.device.type, enabled=self._settings["dtype"] == "bfloat16"),
        ):
            outputs = model.generate(
                **inputs,
                max_new_tokens=self._settings["max_tokens"],
                do_sample=False,
                use_cache=True,
            )
        answers = tokenizer.batch_decode(
            outputs[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
        pairs = zip(answers, batch["answer"], strict=True)
        return sum(got.strip().rstrip(".!?").lower() == wanted.lower() for got, wanted in pairs)


def main(settings):
    stopwatch, validator = Stopwatch(), Examiner(settings)
    # Long answers fit no GPU otherwise.
    is_long = settings["max_tokens"] > 1024
    micro_batch = 1 if is_long else MICRO_BATCH
    with tempfile.TemporaryDirectory() as out:
        config = GRPOConfig(
            out,
            use_cpu=not torch.cuda.is_available(),
            bf16=settings["dtype"] == "bfloat16",
            model_init_kwargs={"dtype": torch.float32},
            gradient_checkpointing=is_long,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=settings["prompts_per_step"]
            * settings["group_size"]
            // micro_batch,
            num_generations=settings["group_size"],
            max_completion_length=settings["max_tokens"],
            learning_rate=settings["lr"],
            lr_scheduler_type="constant",
            max_steps=settings["steps"],
            seed=settings.get("seed", 42),
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        rows = load_dataset("json", data_files=settings["data"], split="train")
        callbacks = [stopwatch, validator] if "until" in settings else [stopwatch]
        reward = f1 if "answer" in rows.column_names else noise
        trainer = GRPOTrainer(settings["model"], reward, config, rows, callbacks=callbacks)
        trainer.train()
    lengths = [
        line["completions/mean_length"] for line in trainer.state.log_history if "reward" in line
    ]
    seconds = [end - start for start, end in pairwise(stopwatch.times)]
    print(json.dumps({"seconds": seconds, "tokens": lengths, "scores": validator.scores}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
