"""Compare gradients with TRL's, on a batch that TRL sampled from a small random model.

Each case takes two optimiser steps on the batch, so that the second has ratios other than 1, and
clips.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook
from workloads import run_peer

from treadle.lm.learner.build import build_learner
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.parity import check_parity
from treadle.lm.settings import LearnerSettings
from treadle.lm.trajectory import Call, Trajectory
from treadle.runtime.groups import TRAIN, Group, Lease, Work

COMMON = {"group_size": 4, "max_tokens": 16, "temperature": 0.8}
GSPO = {
    "loss_type": "grpo",
    "importance_sampling_level": "sequence",
    "epsilon": 3e-4,
    "epsilon_high": 4e-4,
}
CASES = {  # Treadle's settings, and TRL's
    "grpo": ({}, {"loss_type": "dapo"}),
    "grpo as first published": (
        {"aggregation": "episode_mean", "kl_coef": 0.5},
        {"loss_type": "grpo", "beta": 0.5, "use_bias_correction_kl": False},
    ),
    "dr_grpo": ({"algorithm": "dr_grpo"}, {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "dapo": ({"algorithm": "dapo"}, {"loss_type": "dapo", "epsilon_high": 0.28}),
    "gspo": ({"algorithm": "gspo"}, GSPO | {"learning_rate": 1e-6}),
    "cispo": ({"algorithm": "cispo"}, {"loss_type": "cispo", "epsilon_high": 5.0}),
    "lite_ppo": ({"algorithm": "lite_ppo"}, {"loss_type": "dapo", "scale_rewards": "batch"}),
    "two_sided": (
        {"loss": "two_sided", "method_options": {"two_sided": {"cap": 1.3}}},
        {"loss_type": "dapo", "delta": 1.3},
    ),
}


def save_model(folder):
    """Write a small random model with a real tokenizer, and return its end token."""
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer.eos_token_id


def groups_of(saved):
    """Return the batch that TRL sampled, as Treadle's groups."""
    episodes = []
    for prompt, tokens, reward in zip(
        saved["prompt"], saved["completion"], saved["rewards"], strict=True
    ):
        call = Call(
            prompt,
            tokens,
            [0.0] * len(tokens),
            [(0, 0)],
            "finished",
            temperature=COMMON["temperature"],
        )
        episodes.append(Trajectory([call], reward=reward))
    size = COMMON["group_size"]
    groups = []
    for row, start in enumerate(range(0, len(episodes), size)):
        lease = Lease(id=row, work=Work(TRAIN, row, epoch=0), version=0, deadline=0.0)
        groups.append(Group(lease, oldest_version=0, payload=episodes[start : start + size]))
    return groups


def differences(folder, settings, saved):
    """Return each step's distance from TRL's gradient, and the share of tokens that were clipped.

    A distance is a share of the norm of TRL's gradient. The second is taken at TRL's weights.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    distances = []

    def compare(*_):
        # For each of TRL's steps and each parameter, its weights before the step and its gradient.
        step = saved["steps"][len(distances)]
        trl_gradients = {name: gradient for name, (_, gradient) in step.items()}
        errors = [p.grad - trl_gradients[name] for name, p in model.named_parameters()]
        trl_norm = torch.nn.utils.get_total_norm(trl_gradients.values())
        distances.append(torch.nn.utils.get_total_norm(errors) / trl_norm)
        for name, parameter in model.named_parameters():
            trl_weights, _ = saved["steps"][-1][name]
            parameter.data.copy_(trl_weights)

    settings = {"algorithm": "grpo"} | settings
    learner = build_learner(
        model,
        None,
        LearnerSettings(lr=0, max_grad_norm=1e9, update_epochs=2, correction="none", **settings),
        parity=check_parity(model),
        hardware=Hardware(model.device, torch.float32),
        total_steps=1,
        max_tokens=COMMON["max_tokens"],
        pack_tokens=64,
        activation_tokens=64,
    )
    with register_optimizer_step_post_hook(compare):
        clipped = learner.update(groups_of(saved), 1).metrics["clipped_tokens"]
    return distances, clipped


def main():
    """Print the distances for every case, and fail if one is too large."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True)
    python = parser.parse_args().trl_python
    agree = True
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        common = COMMON | {"model": folder, "end_token": save_model(folder)}
        asked = [
            common | {"trl": theirs, "result": f"{folder}/{name}.pt"}
            for name, (_, theirs) in CASES.items()
        ]
        run_peer(python, "trl_gradients.py", asked)
        for name, (ours, _) in CASES.items():
            (first, second), clipped = differences(
                folder, ours, torch.load(Path(folder, f"{name}.pt"))
            )
            print(
                f"{name:24} first step {first:.1e}  second step {second:.1e}  clipped {clipped:.0%}"
            )
            agree &= bool(first < 1e-4 and second < 1e-4)
    if not agree:
        raise SystemExit("The gradients differ.")


if __name__ == "__main__":
    main()
