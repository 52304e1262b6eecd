"""These tests run on a GPU where there is one, and everywhere on the CPU with stand-ins for what only a GPU has.

The stand-ins check Treadle's layouts and bookkeeping. They say nothing about CUDA.
"""

from functools import partial
from itertools import chain, pairwise, repeat
from weakref import WeakValueDictionary

import pytest
import torch
from references import attention_by_rows
from torch.utils._python_dispatch import _disable_current_modes

from treadle.lm.engine.graphs import Capturer
from treadle.lm.model.attention import flash, paged
from treadle.lm.model.attention import triton_kernels as attention
from treadle.lm.model.attention.cached import KVStore
from treadle.lm.model.experts import why_no_kernel
from treadle.lm.model.kernels import triton_experts as experts

CACHED = WeakValueDictionary()


def plain_varlen(
    q, k, v, query_starts, key_starts, max_queries, max_keys, *, scale, window_size, enable_gqa=True
):
    assert len(k) == key_starts[-1]
    outputs = []
    for queries, keys in zip(
        pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True
    ):
        own = [x[slice(*part)].transpose(0, 1) for x, part in ((q, queries), (k, keys), (v, keys))]
        new, length = own[0].shape[1], own[1].shape[1]
        assert new <= max_queries
        assert length <= max_keys
        back = torch.arange(length - new, length)[:, None] - torch.arange(length)
        visible = (back >= -window_size[1]) | (window_size[1] < 0)
        visible &= (back <= window_size[0]) | (window_size[0] < 0)
        out = torch.nn.functional.scaled_dot_product_attention(
            *own, visible, scale=scale, enable_gqa=enable_gqa
        )
        outputs.append(out.transpose(0, 1))
    return torch.cat(outputs)


def cached_tensor(address):
    return next(tensor for tensor in CACHED.values() if tensor.data_ptr() == address)


def plain_store(keys, values, addresses, slots):
    for rows, address in zip((keys, values), addresses.tolist(), strict=True):
        cached_tensor(address)[slots[slots >= 0]] = rows[slots >= 0]


def plain_attend(queries, addresses, rows, kind, scale, sinks):
    keys, values = map(cached_tensor, addresses.tolist())
    paths = [rows.table[row, :length] for row, length in zip(*rows[1:], strict=True)]
    return attention_by_rows(queries, keys, values, paths, kind, scale, sinks)


def plain_grouped_product(x, weights, starts):
    if not isinstance(weights, torch.Tensor):
        weights = weights.dequantised(x.dtype)
    parts = x.split(starts.diff().tolist())
    return torch.cat([rows @ matrix.T for rows, matrix in zip(parts, weights, strict=True)])


@pytest.fixture
def interpreted(monkeypatch, without_kernels):
    """Triton's kernels run in its interpreter, which takes milliseconds for each program."""

    def capture(_, forward):
        """Like a graph, it knows only the operations and the tensors of the pass that it saw."""
        graph = []
        with Tape(graph):
            output = forward()
        # A real capture computes nothing, so here the first replay has been done already.
        replays = iter(chain([lambda: None], repeat(lambda: replay(graph))))
        return lambda: next(replays)(), output

    monkeypatch.setattr(flash, "varlen_attn", partial(opaque, plain_varlen))
    monkeypatch.setattr(flash, "has_kernel", lambda *_: True)
    monkeypatch.setattr(paged, "runs_triton", lambda _: True)
    monkeypatch.setattr(Capturer, "capture", capture)
    monkeypatch.setattr(attention, "WANTED_PROGRAMS", 8)
    for module, name in ((attention, "store"), (attention, "attend"), (experts, "grouped_product")):
        monkeypatch.setattr(module, name, partial(opaque, getattr(module, name)))
    probes = (flash.agrees_with_tiles, paged.why_unusable, why_no_kernel)
    for probe in probes:
        probe.cache_clear()
    yield
    for probe in probes:
        probe.cache_clear()


@pytest.fixture
def stand_ins(monkeypatch, interpreted):
    """Plain PyTorch stands in for Triton's kernels too, which is quick enough for long replies."""
    provide = KVStore.provide

    def provide_and_note(*args, **kwargs):
        tensor = provide(*args, **kwargs)
        CACHED[tensor.data_ptr()] = tensor
        return tensor

    monkeypatch.setattr(KVStore, "provide", provide_and_note)
    monkeypatch.setattr(attention, "store", partial(opaque, plain_store))
    monkeypatch.setattr(attention, "attend", partial(opaque, plain_attend))
    monkeypatch.setattr(experts, "grouped_product", partial(opaque, plain_grouped_product))


def opaque(function, *args, **options):
    """One operation, to a Tape. Like a kernel, it does not wait for the device."""

    def kernel(*args, **options):
        with _disable_current_modes():
            return function(*args, **options)

    if torch.overrides.has_torch_function(args[:1]):
        return torch.overrides.handle_torch_function(kernel, args[:1], *args, **options)
    return kernel(*args, **options)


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
