"""Estimates how long a model's work takes on a device, before any weight is loaded.

Matrix products take most of the time. So the device is timed on one of the model's shape, and the
rest is arithmetic: a token costs two operations for each weight, forwards.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from treadle.lm.model.hardware import Hardware
from treadle.lm.model.kernels import onednn
from treadle.lm.model.loading import ModelFiles
from treadle.runtime.system.machine import device_kind

# The rows of the product that is timed, as many as a short pass has tokens.
TIMED_TOKENS = {"cpu": 256, "gpu": 4096}
# Beyond this width a product gains little speed, and a slow processor would take seconds for it.
MOST_TIMED_WIDTH = {"cpu": 1024, "gpu": 8192}
# A copy must be larger than the processor's caches to show the speed of its memory.
COPIED_BYTES = 64 * 2**20
SECONDS_PER_TIMING = 0.15
# Attention, norms and activations make a pass about so much slower than its products alone.
OTHER_WORK = 1.4
# A layer starts about so many small operations in a pass, each at a fixed cost.
OPERATIONS_PER_LAYER = 60
# AdamW and publishing read and write each trained weight's float32 about so many times.
BYTES_PER_UPDATED_WEIGHT = 4 * 12


@dataclass(frozen=True)
class ModelSpeed:
    """The seconds that one model's basic pieces of work take on one device."""

    # For each token of a forward pass.
    token_seconds: float
    # The least for a pass, which reads all weights and starts each operation.
    pass_seconds: float
    # For an optimiser step on all weights.
    update_seconds: float

    @classmethod
    def measure(cls, files: ModelFiles, hardware: Hardware) -> "ModelSpeed":
        """Time the device for about half a second. Every expert of a mixture counts as used."""
        config = files.config.get_text_config()
        weights = sum(parameter.numel() for parameter in files.skeleton().parameters())
        operations_per_second = _operations_per_second(config.hidden_size, hardware)
        bytes_per_second = _bytes_per_second(hardware.device)

        small = torch.ones(8, device=hardware.device)
        launch_seconds = _seconds_of(lambda: small + small, hardware.device)
        launches = config.num_hidden_layers * OPERATIONS_PER_LAYER
        reading_seconds = weights * hardware.dtype.itemsize / bytes_per_second
        return cls(
            token_seconds=OTHER_WORK * 2 * weights / operations_per_second,
            pass_seconds=reading_seconds + launches * launch_seconds,
            update_seconds=weights * BYTES_PER_UPDATED_WEIGHT / bytes_per_second,
        )

    def sampling_seconds(self, prompt_tokens: float, replies: int, reply_tokens: float) -> float:
        """Return the time to read prompts of so many tokens in all, and sample the replies."""
        tokens = prompt_tokens + replies * reply_tokens
        return tokens * self.token_seconds + reply_tokens * self.pass_seconds

    def learning_seconds(self, tokens: float, *, has_adapter: bool) -> float:
        """Return the time for a step on so many tokens."""
        forward_seconds = tokens * self.token_seconds + self.pass_seconds
        # Going backwards costs as much again for the inputs, and once more for trained weights.
        if has_adapter:
            return 2 * forward_seconds
        return 3 * forward_seconds + self.update_seconds


def _operations_per_second(width: int, hardware: Hardware) -> float:
    tokens = TIMED_TOKENS[device_kind(hardware.device)]
    width = min(width, MOST_TIMED_WIDTH[device_kind(hardware.device)])
    inputs = torch.ones(tokens, width, device=hardware.device, dtype=hardware.dtype)
    weight = torch.ones(2 * width, width, device=hardware.device, dtype=hardware.dtype)
    product: Callable[..., torch.Tensor] = torch.nn.functional.linear
    if hardware.device.type == "cpu" and onednn.works(hardware.dtype):
        product = onednn.product
    seconds = _seconds_of(lambda: product(inputs, weight), hardware.device)
    return 2 * tokens * weight.numel() / seconds


def _bytes_per_second(device: torch.device) -> float:
    source = torch.ones(COPIED_BYTES, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    # Each byte is read once and written once.
    return 2 * COPIED_BYTES / _seconds_of(lambda: target.copy_(source), device)


def _seconds_of(work: Callable[[], object], device: torch.device) -> float:
    """Return the shortest time that some work takes, which other programs disturb the least."""
    times: list[float] = []
    deadline = time.perf_counter() + SECONDS_PER_TIMING
    # The first time sets things up, and can be far longer.
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)
