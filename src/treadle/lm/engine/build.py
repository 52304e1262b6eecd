"""Puts the built-in engine together from the KV cache and the runner that suit a model."""

from typing import Any

from treadle.lm.engine.engine import LocalEngine
from treadle.lm.engine.requests import StopChecker
from treadle.lm.engine.runner import TreeRunner
from treadle.lm.engine.stock import StockCache, StockRunner
from treadle.lm.engine.tree_cache import TreeCache
from treadle.lm.model.attention.cached import KVStore
from treadle.lm.model.compute_paths import ComputePaths
from treadle.lm.model.loading import Model
from treadle.lm.model.routing import Experts
from treadle.lm.model.vision import ImageEncoder

# The most generations that run at once. Each needs a row of logits.
MAX_RUNNING = {"cpu": 128, "cuda": 512}
# The most tokens of prompts in one pass. Longer prompts take several.
PREFILL_TOKENS = {"cpu": 1024, "cuda": 16384}


def build_local_engine(
    model: Model,
    paths: ComputePaths,
    *,
    stop_checker: StopChecker,
    cache_tokens: int,
    experts: Experts | None = None,
    image_encoder: ImageEncoder | None = None,
    engine_class: type[LocalEngine[Any]] = LocalEngine,
) -> LocalEngine[Any]:
    """Return an engine that shares the model's frozen weights. `load` gives it the others.

    With `experts`, each generation records the experts that its tokens were sent to.
    """
    max_running = MAX_RUNNING[paths.device.type]
    if not paths.tree.is_on:
        stock_runner = StockRunner(model, paths, experts, image_encoder)
        return engine_class(stock_runner, StockCache(cache_tokens), stop_checker, max_running)

    store = KVStore()
    runner = TreeRunner(model, paths, experts, image_encoder, store)
    cache = TreeCache(
        store,
        budget=cache_tokens,
        prefill_tokens=PREFILL_TOKENS[paths.device.type],
        records_routes=experts is not None,
        decode_buffer_dtype=paths.dtype if paths.decode_buffer.is_on else None,
    )
    return engine_class(runner, cache, stop_checker, max_running)
