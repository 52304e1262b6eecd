"""Triton's kernels, on a GPU or else in its interpreter. Run as a script, this compiles them."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from treadle.lm.model.attention import triton_kernels as attention
from treadle.lm.model.attention.paged import SlotTable
from treadle.lm.model.attention.spans import AttentionKind, DecodingRows
from treadle.lm.model.kernels import triton_experts as experts
from treadle.lm.model.kernels.quantised import QuantisedWeights, quantise

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PLAIN = AttentionKind(4, 2, 16, 16, window=None, softcap=None, has_sinks=False)
KINDS = {
    "plain": PLAIN,
    "a window": PLAIN._replace(window=70),
    "a soft cap": PLAIN._replace(softcap=1.5),
    "sinks": PLAIN._replace(has_sinks=True, window=5),
    "odd sizes": PLAIN._replace(heads=3, key_heads=1, key_dim=24, value_dim=40),
}
# The bytes that one program may have, by compute capability: T4, A100, RTX 4090 and H100.
SHARED_MEMORY = {75: 64 * 1024, 80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


def relative_error(result, expected):
    return (result.cpu().float() - expected.float()).norm() / expected.float().norm()


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize(("dtype", "programs"), [(torch.float32, 20), (torch.float16, 1)])
def test_attention_on_a_random_tree(name, dtype, programs, monkeypatch):
    from references import attention_by_rows

    monkeypatch.setattr(attention, "WANTED_PROGRAMS", programs)
    kind, slots = KINDS[name], np.random.default_rng(0).permutation(300)
    torch.manual_seed(0)
    paths = [slots[:200], np.r_[slots[:90], slots[200:239]], slots[:1]]
    keys = torch.randn(300, kind.key_heads, kind.key_dim, dtype=dtype)
    values = torch.randn(300, kind.key_heads, kind.value_dim, dtype=dtype)
    queries = torch.randn(4, kind.heads, kind.key_dim, dtype=dtype)
    sinks = torch.randn(kind.heads) if kind.has_sinks else None

    # The last slot is only ever written as padding, and must stay as it is.
    cached = [torch.full((301, *x.shape[1:]), torch.nan).to(DEVICE, dtype) for x in (keys, values)]
    addresses = torch.tensor([tensor.data_ptr() for tensor in cached], device=DEVICE)
    for tensor, rows in zip(cached, (keys, values), strict=True):
        tensor[3:300] = rows[3:]
    new_slots = torch.tensor([0, 1, 2, -1], device=DEVICE)
    attention.store(keys[:4].to(DEVICE), values[:4].to(DEVICE), addresses, new_slots)
    assert cached[0][-1].isnan().all()

    table = SlotTable(4, DEVICE)
    table_rows = torch.tensor([*table.write(paths, set()), 0], device=DEVICE)
    rows = DecodingRows(table.table, table_rows, torch.tensor([200, 129, 1, 0], device=DEVICE))
    on_device = None if sinks is None else sinks.to(DEVICE)
    result = attention.attend(queries.to(DEVICE), addresses, rows, kind, 0.3, on_device)
    expected = attention_by_rows(queries[:3], keys, values, paths, kind, 0.3, sinks)
    assert relative_error(result[:3], expected) < (1e-5 if dtype == torch.float32 else 2e-3)
    assert not result[3].any()


@pytest.mark.parametrize("storage", ["plain", "transposed", 4, 8])
def test_the_experts_products(storage):
    torch.manual_seed(0)
    counts, inputs = [19, 0, 3], 128 if storage in (4, 8) else 100
    x, plain = torch.randn(sum(counts), inputs), torch.randn(3, 80, inputs).to(DEVICE)
    weights = plain.mT.contiguous().mT if storage == "transposed" else plain
    if storage in (4, 8):
        weights = QuantisedWeights.of(quantise(plain, storage), plain.shape, storage)
        plain = weights.dequantised(torch.float32)
    starts = torch.tensor(np.cumsum([0, *counts]), device=DEVICE)
    expected = [rows @ matrix.T for rows, matrix in zip(x.split(counts), plain.cpu(), strict=True)]
    result = experts.grouped_product(x.to(DEVICE), weights, starts)
    assert relative_error(result, torch.cat(expected)) < 1e-5


def test_a_row_that_goes_on_gains_one_entry_and_a_reused_slot_is_not_trusted():
    table = SlotTable(3, torch.device("cpu"))
    (row,) = table.write([np.array([5, 6, 7])], {5, 6, 7})
    table.table[row, 0] = 99  # it stays only if the row is not written again
    rows = table.write([np.array([5, 6, 7, 8]), np.array([5, 6, 7, 9])], {8, 9})
    assert table.table[rows, :4].tolist() == [[99, 6, 7, 8], [5, 6, 7, 9]]
    (row,) = table.write([np.array([1, 2, 3, 8, 4])], {8, 4})
    assert table.table[row, :5].tolist() == [1, 2, 3, 8, 4]


@pytest.mark.slow
def test_the_kernels_compile_for_each_card_within_its_shared_memory(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


def compile_for(capability, kernel, types, constants):
    import triton
    from triton.backends.compiler import GPUTarget

    names = [name for name in kernel.arg_names if name not in constants]
    signature = dict(zip(names, types, strict=True)) | dict.fromkeys(constants, "constexpr")
    aligned = {
        (kernel.arg_names.index(name),): [["tt.divisibility", 16]]
        for name in names
        if signature[name].startswith("*")
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_stages": 2})
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_MEMORY[capability], (kernel, capability)


def compile_all():
    # The heads of Gemma 3 are among the widest. It has no soft cap, but that adds code.
    kind = AttentionKind(8, 4, 256, 256, window=1024, softcap=50.0, has_sinks=True)
    for capability in SHARED_MEMORY:
        dtype, pointer = (torch.float16, "*fp16") if capability < 80 else (torch.bfloat16, "*bf16")
        widths = {"KEY_WIDTH": 1024, "VALUE_WIDTH": 1024, "BLOCK": attention.STORE_BLOCK}
        compile_for(capability, attention.store_kernel, [pointer] * 2 + ["*i64"] * 2, widths)
        types = [pointer, "*i64", "*i32", "*i64", "*i64", "*fp32", "*fp32", "i32", "fp32"]
        constants = attention.attend_constants(kind, dtype)
        compile_for(capability, attention.attend_kernel, types, constants)
        types = ["*fp32", "*fp32", pointer, pointer, "i32"]
        blocks = {"VALUE_DIM": 256, "BLOCK_SPLITS": attention.MAX_SPLITS, "BLOCK_DIM": 256}
        compile_for(capability, attention.combine_kernel, types, blocks)

        bits = {75: 4, 80: 0, 89: 4, 90: 8}[capability]
        strides = {"EXPERT_STRIDE": 1536 * 2048, "OUTPUT_STRIDE": 2048, "INPUT_STRIDE": 1}
        constants = strides | {"OUTPUTS": 1536, "INPUTS": 2048, "BITS": bits} | experts.BLOCKS
        types = [pointer, "*i64", pointer, "*u8" if bits else pointer, "*fp32", "*fp32"]
        compile_for(capability, experts.product_kernel, types, constants)


if __name__ == "__main__":
    compile_all()
