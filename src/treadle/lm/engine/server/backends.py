"""What differs between vLLM and SGLang: command lines, routes and field names."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from treadle.lm.engine.requests import Sampling
from treadle.lm.settings import MAX_CANDIDATES

Json = dict[str, Any]
Post = Callable[[str, Json], None]  # raises unless the server says that it succeeded


@dataclass(frozen=True)
class ServerLaunch:
    """What a server is started with."""

    model: str
    on_cpu: bool
    dtype: str
    context: int | None  # tokens; None for the server's own choice
    lora_rank: int
    tensor_parallel: int
    memory_share: float  # of each device
    # The server takes the head as a tensor of its own, which comes with the first version.
    unties_head: bool = False
    sleeps: bool = False  # it gives up its GPU's memory while a learner there works
    has_several_parts: bool = False  # its checkpoint holds more than a language model


class ServerRequest(NamedTuple):
    """A request for tokens, before it is put into one server's words."""

    context: list[int]
    max_tokens: int
    seed: int
    sampling: Sampling
    end_tokens: Collection[int]
    adapter: str | None
    salt: str  # only requests with the same one share cached prefixes


class ServerBackend(Protocol):
    """Speaks to one kind of server."""

    name: str
    environment: dict[str, str]
    takes_unix_socket: bool
    route: str  # that samples

    def arguments(self, launch: ServerLaunch, address: Path | int) -> list[str]:
        """Return the arguments that serve on a Unix socket, or on a port of loopback."""

    def key_arguments(self, key: str, folder: Path) -> list[str]:
        """Return the arguments that make the server ask for a key. `folder` is a private one."""

    def body(self, request: ServerRequest) -> Json:
        """Return the JSON of a request.

        It states every sampling field, since a missing one is taken from the model's generation
        config.
        """

    def tokens(self, event: Json) -> Iterable[tuple[int, float]]:
        """Return the new ids in an event, with their log-probabilities after temperature."""

    def candidates(self, event: Json) -> Iterable[dict[int, float]]:
        """Return for each new id the log-probabilities of the likeliest tokens, by their ids."""

    def load_weights(self, post: Post, folder: Path) -> None:
        """Have the server replace its weights by those in a folder."""

    def load_adapter(self, post: Post, folder: Path, instead_of: str | None) -> None:
        """Have the server load an adapter under its folder's name, and drop the old one."""

    def sleep(self, post: Post) -> None:
        """Have a server without requests move its weights to main memory, and drop its cache."""

    def wake(self, post: Post) -> None:
        """Have it take its GPU's memory again."""


NEUTRAL_SAMPLING = {
    "n": 1,
    "min_p": 0.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
}
NO_TOP_K = -1
# Tokens in an event, apart from a reply's first and last. With one, reading the events in Python
# would take longer than a fast GPU takes to sample them.
STREAM_INTERVAL = 8


def _sampling_fields(request: ServerRequest) -> Json:
    """Return the fields that both servers name alike."""
    top_k = request.sampling.top_k
    if top_k == 0:
        top_k = NO_TOP_K
    return NEUTRAL_SAMPLING | {
        "temperature": request.sampling.temperature,
        "top_p": request.sampling.top_p,
        "top_k": top_k,
        "stop_token_ids": sorted(request.end_tokens),
        "stream_interval": STREAM_INTERVAL,
    }


def _flags(values: Json) -> list[str]:
    """Return command-line flags. True gives a bare flag, and None gives none."""
    flags = []
    for name, value in values.items():
        if value is True:
            flags.append(f"--{name}")
        elif value is not None:
            flags.append(f"--{name}={value}")
    return flags


class Vllm:
    """The `ServerBackend` for vLLM."""

    name = "vLLM"
    route = "/v1/completions"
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
        """Return the arguments that serve on a Unix socket."""
        flags: Json = {
            "uds": address,
            "served-model-name": "policy",
            "dtype": launch.dtype,
            "max-model-len": launch.context,
            "tensor-parallel-size": launch.tensor_parallel,
            "gpu-memory-utilization": launch.memory_share,
            "generation-config": "vllm",
            # By default they are from before the temperature.
            "logprobs-mode": "processed_logprobs",
            "max-logprobs": MAX_CANDIDATES,
        }
        if launch.on_cpu:
            # There, a seeded request whose prompt is split between two passes kills the server.
            flags["no-enable-chunked-prefill"] = True
        if launch.sleeps:
            flags["enable-sleep-mode"] = True
        if launch.unties_head:
            flags["hf-overrides"] = '{"tie_word_embeddings": false}'
            flags["model-loader-extra-config"] = '{"enable_weights_track": false}'
        if launch.lora_rank:
            large_enough = [rank for rank in self.LORA_RANKS if rank >= launch.lora_rank]
            flags["enable-lora"] = True
            flags["max-lora-rank"] = min(large_enough, default=launch.lora_rank)
        return ["serve", launch.model, *_flags(flags)]

    def key_arguments(self, key: str, folder: Path) -> list[str]:
        """Return no arguments, since only its owner can open the socket."""
        return []

    def body(self, request: ServerRequest) -> Json:
        """Return the JSON of a streamed completion, with ids for text."""
        return _sampling_fields(request) | {
            "model": request.adapter or "policy",
            "prompt": request.context,
            "max_tokens": request.max_tokens,
            "min_tokens": 0,
            "seed": request.seed,
            "cache_salt": request.salt,
            "logprobs": request.sampling.candidates,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "stream": True,
        }

    def tokens(self, event: Json) -> Iterable[tuple[int, float]]:
        """Yield the new ids in an event, with their log-probabilities."""
        for choice in event["choices"]:
            if choice["token_ids"]:
                yield from zip(
                    choice["token_ids"], choice["logprobs"]["token_logprobs"], strict=True
                )

    def candidates(self, event: Json) -> Iterable[dict[int, float]]:
        """Yield the likeliest tokens for each new id. The sampled one is always among them."""
        for choice in event["choices"]:
            if not choice["token_ids"]:
                continue
            for by_name in choice["logprobs"]["top_logprobs"]:
                yield {
                    int(name.removeprefix("token_id:")): float(logprob)
                    for name, logprob in by_name.items()
                }

    def load_weights(self, post: Post, folder: Path) -> None:
        """Pause the server, reload its weights from a folder, and resume."""
        post("/pause?mode=abort&clear_cache=true", {})
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        post("/collective_rpc", reload)
        post("/resume", {})

    def load_adapter(self, post: Post, folder: Path, instead_of: str | None) -> None:
        """Load an adapter under its folder's name, and drop the old one."""
        post("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
        if instead_of:
            post("/v1/unload_lora_adapter", {"lora_name": instead_of})

    def sleep(self, post: Post) -> None:
        """Move the weights to main memory, and drop the cache."""
        post("/sleep?level=1", {})

    def wake(self, post: Post) -> None:
        """Take the GPU's memory again."""
        post("/wake_up", {})


class Sglang:
    """The `ServerBackend` for SGLang."""

    name = "SGLang"
    route = "/generate"
    takes_unix_socket = False
    SPARE_CONTEXT = 8  # tokens; it keeps the last few of its context from requests

    def __init__(self) -> None:
        self.environment = {
            "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
        }

    def arguments(self, launch: ServerLaunch, address: Path | int) -> list[str]:
        """Return the arguments that serve on a port of loopback."""
        context = launch.context
        if context:
            context += self.SPARE_CONTEXT
        flags: Json = {
            "host": "127.0.0.1",
            "port": address,
            "dtype": launch.dtype,
            "context-length": context,
            "tp-size": launch.tensor_parallel,
            "mem-fraction-static": launch.memory_share,
            "sampling-defaults": "openai",
            "incremental-streaming-output": True,
        }
        if launch.sleeps:
            flags |= {"enable-memory-saver": True, "enable-weights-cpu-backup": True}
        if launch.lora_rank:
            flags |= {
                "enable-lora": True,
                "max-lora-rank": launch.lora_rank,
                "lora-target-modules": "all",
            }
        return ["serve", "--model-path", launch.model, *_flags(flags)]

    def key_arguments(self, key: str, folder: Path) -> list[str]:
        """Pass the key in a file. Any user can reach the port, and can read a command line."""
        config = folder / "key.yaml"
        config.write_text(f"api-key: {key}\n")
        return ["--config", str(config)]

    def body(self, request: ServerRequest) -> Json:
        """Return the JSON of a streamed request to the native route."""
        sampling = _sampling_fields(request) | {
            "max_new_tokens": request.max_tokens,
            "min_new_tokens": 0,
            "sampling_seed": request.seed,
        }
        return {
            "input_ids": request.context,
            "sampling_params": sampling,
            "lora_path": request.adapter,
            "cache_salt": request.salt,
            "return_logprob": True,
            "logprob_start_len": -1,
            "top_logprobs_num": request.sampling.candidates,
            "stream": True,
        }

    def tokens(self, event: Json) -> Iterable[tuple[int, float]]:
        """Return the new ids in an event, with their log-probabilities."""
        entries = event["meta_info"].get("output_token_logprobs", ())
        return [(token, logprob) for logprob, token, *_ in entries]

    def candidates(self, event: Json) -> Iterable[dict[int, float]]:
        """Yield the likeliest tokens for each new id."""
        for entries in event["meta_info"].get("output_top_logprobs", ()):
            yield {int(token): float(logprob) for logprob, token, *_ in entries}

    def load_weights(self, post: Post, folder: Path) -> None:
        """Abort all requests, and reload the weights from a folder."""
        # A flush would be refused while a request is still being aborted. The new salt makes the
        # old cache unreachable.
        post(
            "/update_weights_from_disk",
            {"model_path": str(folder), "abort_all_requests": True, "flush_cache": False},
        )

    def load_adapter(self, post: Post, folder: Path, instead_of: str | None) -> None:
        """Load an adapter under its folder's name, and drop the old one."""
        post("/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
        if instead_of:
            post("/unload_lora_adapter", {"lora_name": instead_of})

    def sleep(self, post: Post) -> None:
        """Move the weights to main memory, and drop the cache."""
        # It refuses while a request runs, and one that was hung up on may not have ended yet.
        post("/pause_generation", {"mode": "abort"})
        post("/release_memory_occupation", {})

    def wake(self, post: Post) -> None:
        """Take the GPU's memory again."""
        post("/resume_memory_occupation", {})
        post("/continue_generation", {})


BACKENDS: dict[str, Callable[[], ServerBackend]] = {"vllm": Vllm, "sglang": Sglang}
