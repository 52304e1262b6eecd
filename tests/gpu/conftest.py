"""These tests run on a GPU where there is one, and everywhere on the CPU with stand-ins for what only a GPU has.

The stand-ins check Treadle's layouts and bookkeeping. They say nothing about CUDA.
"""

from itertools import pairwise

import pytest
import torch

from treadle.lm.engine.graphs import Capturer
from treadle.lm.model.attention import flash


def plain_varlen(
    q, k, v, query_starts, key_starts, max_queries, max_keys, *, scale, window_size, enable_gqa=True
):
    assert len(k) == key_starts[-1] or not k.requires_grad, (
        "the kernel would leave their gradients uninitialised"
    )
    outputs = []
    for queries, keys in zip(
        pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True
    ):
        own = [x[slice(*part)].transpose(0, 1) for x, part in ((q, queries), (k, keys), (v, keys))]
        new, length = own[0].shape[1], own[1].shape[1]
        assert new <= max_queries
        assert length <= max_keys
        back = torch.arange(length - new, length)[:, None] - torch.arange(length)
        visible = (back >= -window_size[1]) & ((back <= window_size[0]) | (window_size[0] < 0))
        out = torch.nn.functional.scaled_dot_product_attention(
            *own, visible, scale=scale, enable_gqa=enable_gqa
        )
        outputs.append(out.transpose(0, 1))
    return torch.cat(outputs)


@pytest.fixture
def stand_ins(monkeypatch, without_kernels):
    def capture(_, forward):
        """Like a graph, it knows only the operations and the tensors of the pass that it saw."""
        graph = []
        with Tape(graph):
            output = forward()
        return lambda: replay(graph), output

    monkeypatch.setattr(
        flash, "varlen_attn", lambda *args, **options: opaque(plain_varlen, *args, **options)
    )
    monkeypatch.setattr(flash, "has_kernel", lambda *_: True)
    monkeypatch.setattr(Capturer, "run_without_syncing", lambda _, forward: forward())
    monkeypatch.setattr(Capturer, "capture", capture)
    flash.agrees_with_tiles.cache_clear()
    yield
    flash.agrees_with_tiles.cache_clear()


def opaque(function, *args, **options):
    """One operation, to a Tape."""
    if torch.overrides.has_torch_function(args[:1]):
        return torch.overrides.handle_torch_function(function, args[:1], *args, **options)
    return function(*args, **options)


class Tape(torch.overrides.TorchFunctionMode):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.graph.append((function, args, kwargs or {}, result := function(*args, **kwargs or {})))
        return result


def replay(graph):
    for function, args, kwargs, result in graph:
        for old, new in zip(
            *map(torch.utils._pytree.tree_leaves, (result, function(*args, **kwargs))), strict=True
        ):
            if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                old.copy_(new)


@pytest.fixture(params=["cuda", "stand-ins"])
def device(request):
    if request.param == "stand-ins":
        request.getfixturevalue("stand_ins")
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return torch.device("cuda", 0)
