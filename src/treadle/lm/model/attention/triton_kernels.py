# mypy: allow-untyped-defs
"""Attention for rows of one new token each, which reads the keys where the cache has them.

Each row has a list of slots in a table. Its keys are split between several programs, so that a few
long rows still fill the GPU, and a second kernel combines their results (flash decoding; Dao et
al., 2023). Query heads that share a key head share one program, so a key is read once for a row.

The kernels read the cache's addresses from a tensor, and do not take them as arguments. A CUDA
graph fixes its arguments, and this way it stays valid when the cache is freed and made anew.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from treadle.lm.model.attention.spans import AttentionKind, DecodingRows

# About so many programs keep the largest GPUs busy.
WANTED_PROGRAMS = 1024
MAX_SPLITS = 32
MIN_BLOCK = 16  # the least size of a matrix that Triton multiplies
# Of the keys that a program holds at once. A T4 has only 64 KB of shared memory.
BLOCK_BYTES = 16_384
MAX_BLOCK_KEYS = 64
STORE_BLOCK = 1024  # numbers
# This stands for minus infinity, whose differences are not numbers.
LOWEST = tl.constexpr(-1e30)


def store(
    keys: torch.Tensor,  # [tokens, key heads, dim]
    values: torch.Tensor,
    addresses: torch.Tensor,  # int64 [2]: of the layer's cached keys, and of its values
    slots: torch.Tensor,  # int64 [tokens]; a negative one is padding
) -> None:
    """Write each token's keys and values to its slot."""
    widths = {"KEY_WIDTH": keys[0].numel(), "VALUE_WIDTH": values[0].numel()}
    grid = (len(slots), triton.cdiv(max(widths.values()), STORE_BLOCK))
    # Triton launches on the current GPU, whichever has the tensors.
    with torch.cuda.device_of(keys):
        store_kernel[grid](
            keys.contiguous(), values.contiguous(), addresses, slots, **widths, BLOCK=STORE_BLOCK
        )


def attend(
    queries: torch.Tensor,  # [rows, heads, key dim], in the dtype of the cache
    addresses: torch.Tensor,
    rows: DecodingRows,
    kind: AttentionKind,
    scale: float,
    sinks: torch.Tensor | None,  # [heads]
) -> torch.Tensor:
    """Return [rows, heads, value dim]. A row without keys gets zeros."""
    count, heads, _ = queries.shape
    splits = min(MAX_SPLITS, triton.next_power_of_2(WANTED_PROGRAMS // count // kind.key_heads + 1))
    outputs = queries.new_empty(count, heads, splits, kind.value_dim, dtype=torch.float32)
    log_sums = queries.new_empty(count, heads, splits, dtype=torch.float32)
    with torch.cuda.device_of(queries):
        attend_kernel[count, kind.key_heads, splits](
            queries.contiguous(),
            addresses,
            rows.table,
            rows.table_rows,
            rows.lengths,
            outputs,
            log_sums,
            rows.table.shape[1],
            scale,
            **attend_constants(kind, queries.dtype),
            num_stages=2,
        )

    result = queries.new_empty(count, heads, kind.value_dim)
    with torch.cuda.device_of(queries):
        combine_kernel[count, heads](
            outputs,
            log_sums,
            sinks,
            result,
            splits,
            VALUE_DIM=kind.value_dim,
            BLOCK_SPLITS=MAX_SPLITS,
            BLOCK_DIM=triton.next_power_of_2(kind.value_dim),
        )
    return result


def attend_constants(kind: AttentionKind, dtype: torch.dtype) -> dict[str, Any]:
    """Return the values that `attend_kernel` is compiled for."""
    group = kind.heads // kind.key_heads
    key_block = _block(kind.key_dim)
    fitting_keys = BLOCK_BYTES // key_block // dtype.itemsize
    return {
        "GROUP": group,
        "KEY_HEADS": kind.key_heads,
        "KEY_DIM": kind.key_dim,
        "VALUE_DIM": kind.value_dim,
        "WINDOW": kind.window or 0,
        "SOFTCAP": float(kind.softcap or 0),
        "BLOCK_GROUP": _block(group),
        "BLOCK_KEY_DIM": key_block,
        "BLOCK_VALUE_DIM": _block(kind.value_dim),
        "BLOCK_KEYS": min(MAX_BLOCK_KEYS, _block(fitting_keys)),
    }


def _block(size: int) -> int:
    return max(MIN_BLOCK, triton.next_power_of_2(size))


@triton.jit
def _pointer_at(address, like):
    pointer = tl.load(address).to(tl.pointer_type(like.dtype.element_ty))
    # PyTorch aligns its tensors, and the compiler needs to know that for wide loads.
    return tl.multiple_of(pointer, 16)


@triton.jit
def store_kernel(
    keys,
    values,
    addresses,
    slots,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Copy one block of one token's keys and values."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(slots + token)
    if slot < 0:
        return

    is_key = columns < KEY_WIDTH
    key = tl.load(keys + token * KEY_WIDTH + columns, is_key)
    tl.store(_pointer_at(addresses, keys) + slot * KEY_WIDTH + columns, key, is_key)

    is_value = columns < VALUE_WIDTH
    value = tl.load(values + token * VALUE_WIDTH + columns, is_value)
    tl.store(_pointer_at(addresses + 1, values) + slot * VALUE_WIDTH + columns, value, is_value)


@triton.jit
def attend_kernel(
    queries,
    addresses,
    table,
    table_rows,
    lengths,
    outputs,
    log_sums,
    table_width,
    scale,
    GROUP: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_GROUP: tl.constexpr,
    BLOCK_KEY_DIM: tl.constexpr,
    BLOCK_VALUE_DIM: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
):
    """Attend with one row's queries of one key head to one split of its keys."""
    row = tl.program_id(0)
    key_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    keys = _pointer_at(addresses, queries)
    values = _pointer_at(addresses + 1, queries)
    path = table + tl.load(table_rows + row) * table_width

    length = tl.load(lengths + row).to(tl.int32)
    visible = length
    if WINDOW > 0:
        visible = tl.minimum(length, WINDOW)
    keys_per_split = tl.cdiv(visible, splits * BLOCK_KEYS) * BLOCK_KEYS
    start = length - visible + split * keys_per_split
    stop = tl.minimum(start + keys_per_split, length)

    members = tl.arange(0, BLOCK_GROUP)
    is_head = members < GROUP
    heads = (row * KEY_HEADS + key_head) * GROUP + members  # counted over all rows
    key_dims = tl.arange(0, BLOCK_KEY_DIM)[None, :]
    value_dims = tl.arange(0, BLOCK_VALUE_DIM)[None, :]
    is_query = is_head[:, None] & (key_dims < KEY_DIM)
    query = tl.load(queries + heads[:, None] * KEY_DIM + key_dims, is_query, other=0.0)

    # The softmax is kept up to date block by block, relative to the highest score so far.
    highest = tl.full([BLOCK_GROUP], LOWEST, tl.float32)
    total = tl.zeros([BLOCK_GROUP], tl.float32)
    output = tl.zeros([BLOCK_GROUP, BLOCK_VALUE_DIM], tl.float32)
    for first in range(start, stop, BLOCK_KEYS):
        depths = first + tl.arange(0, BLOCK_KEYS)
        is_seen = depths < stop
        slots = tl.load(path + depths, is_seen, other=0).to(tl.int64)
        places = (slots * KEY_HEADS + key_head)[:, None]
        is_key = is_seen[:, None] & (key_dims < KEY_DIM)
        key = tl.load(keys + places * KEY_DIM + key_dims, is_key, other=0.0)
        is_value = is_seen[:, None] & (value_dims < VALUE_DIM)
        value = tl.load(values + places * VALUE_DIM + value_dims, is_value, other=0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            # This is the hyperbolic tangent.
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        scores = tl.where(is_seen[None, :], scores, LOWEST)

        new_highest = tl.maximum(highest, tl.max(scores, 1))
        kept_share = tl.exp(highest - new_highest)
        weights = tl.exp(scores - new_highest[:, None])
        total = total * kept_share + tl.sum(weights, 1)
        added = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        output = output * kept_share[:, None] + added
        highest = new_highest

    # The highest score adds 1 to the total, so this changes only a split without keys.
    total = tl.maximum(total, 1.0)
    results = heads * splits + split
    tl.store(log_sums + results, highest + tl.log(total), is_head)
    is_output = is_head[:, None] & (value_dims < VALUE_DIM)
    tl.store(
        outputs + results[:, None] * VALUE_DIM + value_dims, output / total[:, None], is_output
    )


@triton.jit
def combine_kernel(
    outputs,
    log_sums,
    sinks,
    result,
    splits,
    VALUE_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    """Weigh the splits of one row's head by their shares of the softmax."""
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    numbers = tl.arange(0, BLOCK_SPLITS)
    places = head * splits + numbers
    dims = tl.arange(0, BLOCK_DIM)
    split_log_sums = tl.load(log_sums + places, numbers < splits, other=LOWEST)
    is_output = (numbers < splits)[:, None] & (dims < VALUE_DIM)[None, :]
    parts = tl.load(outputs + places[:, None] * VALUE_DIM + dims[None, :], is_output, other=0.0)

    highest = tl.max(split_log_sums, 0)
    weights = tl.exp(split_log_sums - highest)
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + tl.program_id(1)).to(tl.float32) - highest)
    combined = tl.sum(parts * weights[:, None], 0) / total
    tl.store(result + head * VALUE_DIM + dims, combined, dims < VALUE_DIM)
