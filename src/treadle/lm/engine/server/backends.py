"""What differs between vLLM and SGLang: command lines, routes and field names."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from treadle.lm.engine.requests import Sampling

Json = dict[str, Any]
Post = Callable[[str, Json], None]  # raises unless the server says that it succeeded


@dataclass(frozen=True)
class ServerLaunch:
    model: str
    on_cpu: bool
    dtype: str
    context: int | None  # tokens; None for the server's own choice
    lora_rank: int
    tensor_parallel: int
    memory_share: float  # of each device
    unties_head: bool = False  # the server takes the head as a tensor of its own, which comes with the first version


class Ask(NamedTuple):
    context: list[int]
    max_tokens: int
    seed: int
    sampling: Sampling
    end_tokens: Collection[int]
    adapter: str | None
    salt: str  # only requests with the same one share cached prefixes


class ServerBackend(Protocol):
    name: str
    environment: dict[str, str]
    takes_unix_socket: bool
    route: str  # that samples

    def arguments(self, launch: ServerLaunch, address: Path | int) -> list[str]:
        """The address is a Unix socket or a port on loopback."""

    def key_arguments(self, key: str, folder: Path) -> list[str]:
        """Return the arguments that make the server ask for this key. It may be written into the private `folder`."""

    def body(self, ask: Ask) -> Json:
        """It states every sampling field, since a missing one is taken from the model's generation config."""

    def tokens(self, event: Json) -> Iterable[tuple[int, float]]:
        """The new ids in a streamed event, with their log-probabilities after temperature."""

    def load_weights(self, post: Post, folder: Path) -> None: ...

    def load_adapter(self, post: Post, folder: Path, instead_of: str | None) -> None:
        """Under the folder's name."""


UNBIASED = {
    "n": 1,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
}


def _sampling(ask: Ask) -> Json:
    """The fields that both servers name alike."""
    return UNBIASED | {
        "temperature": ask.sampling.temperature,
        "top_p": ask.sampling.top_p,
        "top_k": ask.sampling.top_k or -1,
        "stop_token_ids": sorted(ask.end_tokens),
    }


def _flags(values: Json) -> list[str]:
    given = {name: value for name, value in values.items() if value is not None}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in given.items()]


class Vllm:
    name, route = "vLLM", "/v1/completions"
    takes_unix_socket = True  # its control routes take no key, so other users must not reach them
    LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that it accepts as a maximum

    def __init__(self) -> None:
        self.environment = {
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
        }

    def arguments(self, launch: ServerLaunch, address: Path | int) -> list[str]:
        flags: Json = {
            "uds": address,
            "served-model-name": "policy",
            "dtype": launch.dtype,
            "max-model-len": launch.context,
            "tensor-parallel-size": launch.tensor_parallel,
            "gpu-memory-utilization": launch.memory_share,
            "generation-config": "vllm",
            "logprobs-mode": "processed_logprobs",  # by default they are from before the temperature
        }
        if (
            launch.on_cpu
        ):  # there, a seeded request whose prompt is split between two passes kills it
            flags["no-enable-chunked-prefill"] = True
        if launch.unties_head:
            flags["hf-overrides"] = '{"tie_word_embeddings": false}'
            flags["model-loader-extra-config"] = '{"enable_weights_track": false}'
        if rank := launch.lora_rank:
            flags |= {
                "enable-lora": True,
                "max-lora-rank": next((r for r in self.LORA_RANKS if r >= rank), rank),
            }
        return ["serve", launch.model, *_flags(flags)]

    def key_arguments(self, key: str, folder: Path) -> list[str]:
        return []  # only the owner can open its socket

    def body(self, ask: Ask) -> Json:
        return _sampling(ask) | {
            "model": ask.adapter or "policy",
            "prompt": ask.context,
            "max_tokens": ask.max_tokens,
            "min_tokens": 0,
            "seed": ask.seed,
            "cache_salt": ask.salt,
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "stream": True,
        }

    def tokens(self, event: Json) -> Iterable[tuple[int, float]]:
        for choice in event["choices"]:
            if choice["token_ids"]:
                yield from zip(
                    choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True
                )

    def load_weights(self, post: Post, folder: Path) -> None:
        post("/pause?mode=abort&clear_cache=true", {})
        post(
            "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        )
        post("/resume", {})

    def load_adapter(self, post: Post, folder: Path, instead_of: str | None) -> None:
        post("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
        if instead_of:
            post("/v1/unload_lora_adapter", {"lora_name": instead_of})


class Sglang:
    name, route = "SGLang", "/generate"
    takes_unix_socket = False
    SPARE_CONTEXT = 8  # tokens; it keeps the last few of its context from requests

    def __init__(self) -> None:
        self.environment = {
            "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
        }

    def arguments(self, launch: ServerLaunch, address: Path | int) -> list[str]:
        flags: Json = {
            "host": "127.0.0.1",
            "port": address,
            "dtype": launch.dtype,
            "context-length": launch.context and launch.context + self.SPARE_CONTEXT,
            "tp-size": launch.tensor_parallel,
            "mem-fraction-static": launch.memory_share,
            "sampling-defaults": "openai",
            "incremental-streaming-output": True,
        }
        if launch.lora_rank:
            flags |= {
                "enable-lora": True,
                "max-lora-rank": launch.lora_rank,
                "lora-target-modules": "all",
            }
        return ["serve", "--model-path", launch.model, *_flags(flags)]

    def key_arguments(self, key: str, folder: Path) -> list[str]:
        # Every user of the machine can reach a port on loopback, and can read a command line too.
        config = folder / "key.yaml"
        config.write_text(f"api-key: {key}\n")
        return ["--config", str(config)]

    def body(self, ask: Ask) -> Json:
        sampling = _sampling(ask) | {
            "max_new_tokens": ask.max_tokens,
            "min_new_tokens": 0,
            "sampling_seed": ask.seed,
        }
        return {
            "input_ids": ask.context,
            "sampling_params": sampling,
            "lora_path": ask.adapter,
            "cache_salt": ask.salt,
            "return_logprob": True,
            "logprob_start_len": -1,
            "stream": True,
        }

    def tokens(self, event: Json) -> Iterable[tuple[int, float]]:
        return [
            (token, logprob)
            for logprob, token, *_ in event["meta_info"].get("output_token_logprobs", ())
        ]

    def load_weights(self, post: Post, folder: Path) -> None:
        # A flush would be refused while a request is still being aborted. The new salt makes the old cache unreachable.
        post(
            "/update_weights_from_disk",
            {"model_path": str(folder), "abort_all_requests": True, "flush_cache": False},
        )

    def load_adapter(self, post: Post, folder: Path, instead_of: str | None) -> None:
        post("/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
        if instead_of:
            post("/unload_lora_adapter", {"lora_name": instead_of})


DIALECTS: dict[str, Callable[[], ServerBackend]] = {"vllm": Vllm, "sglang": Sglang}
