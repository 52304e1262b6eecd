"""Two optimiser steps of TRL's GRPOTrainer on one batch, saved with their gradients. It runs in TRL's environment."""

import json
import sys
import tempfile

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

PROMPTS = ["Name a fruit.", "Count to three, slowly.", "What colour is the sky?"]


def main(settings):
    saved = {"steps": []}

    def reward(completion_ids, **_):
        saved["rewards"] = [
            100.0 * (sum(tokens) % 7) for tokens in completion_ids
        ]  # large beside either's epsilon
        return saved["rewards"]

    class Trainer(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            for part in ("prompt", "completion"):
                rows = zip(batch[f"{part}_ids"], batch[f"{part}_mask"], strict=True)
                saved[part] = [ids[mask.bool()].tolist() for ids, mask in rows]
            return batch

    class Keeper(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            saved["steps"].append(
                {name: (p.detach().clone(), p.grad.clone()) for name, p in model.named_parameters()}
            )

    with tempfile.TemporaryDirectory() as out:
        config = GRPOConfig(
            out,
            use_cpu=True,
            bf16=False,
            model_init_kwargs={"dtype": torch.float32},
            per_device_train_batch_size=len(PROMPTS) * settings["group_size"],
            num_generations=settings["group_size"],
            max_completion_length=settings["max_tokens"],
            temperature=settings["temperature"],
            generation_kwargs={
                "sequence_bias": [[[settings["end_token"]], 6.0]]
            },  # so that the lengths differ
            num_iterations=2,
            max_steps=2,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **{"learning_rate": 3e-3} | settings["trl"],
        )
        Trainer(
            settings["model"],
            reward,
            config,
            Dataset.from_dict({"prompt": PROMPTS}),
            callbacks=[Keeper()],
        ).train()
    torch.save(saved, settings["result"])


if __name__ == "__main__":
    for each in json.loads(sys.argv[1]):
        main(each)
    print(json.dumps({"done": True}))
