"""Puts the built-in engine together from the KV cache and the runner that suit a model."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from treadle.lm.engine.engine import LocalEngine
from treadle.lm.engine.gpu_runner import GpuRunner
from treadle.lm.engine.hybrid_cache import HybridCache
from treadle.lm.engine.lookahead import LookaheadEngine
from treadle.lm.engine.requests import StopChecker
from treadle.lm.engine.runner import TreeRunner
from treadle.lm.engine.stock import StockCache, StockRunner
from treadle.lm.engine.tree_cache import TreeCache
from treadle.lm.model.attention.cached import KVStore
from treadle.lm.model.compute_paths import ComputePaths
from treadle.lm.model.loading import Model
from treadle.lm.model.routing import Experts
from treadle.lm.model.vision import ImageEncoder


class EngineLimits(NamedTuple):
    """How much an engine takes on at once, which decides its memory."""

    cache_tokens: int
    # The most generations that run at once. Each needs a row of logits.
    max_running: int
    # The most tokens of prompts in one pass. Longer prompts take several.
    prefill_tokens: int


def build_local_engine(
    model: Model,
    paths: ComputePaths,
    *,
    stop_checker: StopChecker,
    limits: EngineLimits,
    experts: Experts | None = None,
    image_encoder: ImageEncoder | None = None,
    engine_class: type[LocalEngine[Any]] = LocalEngine,
) -> LocalEngine[Any]:
    """Return an engine that shares the model's frozen weights. `load` gives it the others.

    With `experts`, each generation records the experts that its tokens were sent to.
    """
    if not paths.tree.is_on:
        stock_runner = StockRunner(model, paths, experts, image_encoder)
        stock_cache = StockCache(limits.cache_tokens)
        return engine_class(stock_runner, stock_cache, stop_checker, limits.max_running)

    store = KVStore()
    runner_class: Callable[..., TreeRunner] = TreeRunner
    if paths.paged.is_on:
        runner_class = partial(GpuRunner, max_running=limits.max_running)
        if engine_class is LocalEngine and not paths.state_tokens:
            engine_class = LookaheadEngine
    runner = runner_class(model, paths, experts, image_encoder, store)

    cache_class: Callable[..., TreeCache] = TreeCache
    if paths.state_tokens:
        cache_class = partial(HybridCache, state_tokens=paths.state_tokens, device=paths.device)
    cache = cache_class(
        store,
        budget=limits.cache_tokens,
        prefill_tokens=limits.prefill_tokens,
        # Growing would copy the cache, and leave gaps in a GPU's memory.
        allocates_once=paths.paged.is_on,
        records_routes=experts is not None,
        decode_buffer_dtype=paths.dtype if paths.decode_buffer.is_on else None,
    )
    return engine_class(runner, cache, stop_checker, limits.max_running)
