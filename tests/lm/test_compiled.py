"""The compiled kernels, against PyTorch in float64 and against transformers' own forward."""

import copy
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import tiny
import torch
import torch.nn.functional as F
from gradients import applied_gradient, assert_same, naive_gradient, varied_groups

from treadle.lm.engine.requests import Request, Sampling
from treadle.lm.engine.sampling import sample
from treadle.lm.learner.packing import pack_calls
from treadle.lm.model.attention.compiled import CompiledAttention
from treadle.lm.model.compiled import head, layers, library
from treadle.lm.model.dense import families
from treadle.lm.model.parity import check_parity
from treadle.native import program
from treadle.native.compiler import CannotCompile, compile_and_load, instruction_set
from treadle.native.products import as_left, multiply, transposed

try:
    ALL_SETS = ["x86_64_v3", "x86_64_v4", "x86_64_v4+avx512bf16"]
    INSTRUCTION_SETS = ALL_SETS[: ALL_SETS.index(instruction_set()) + 1]
except CannotCompile as reason:
    pytest.skip(f"no compiled kernels: {reason}", allow_module_level=True)

TOLERANCE = {torch.float32: 2e-6, torch.bfloat16: 0.01}


@pytest.fixture(params=INSTRUCTION_SETS)
def instructions(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
def dtype(request, instructions, monkeypatch):
    """Use the kernels of each dtype, for each instruction set that this processor has."""
    kernels = program.Library(library.SOURCE, request.param, instructions)
    monkeypatch.setattr(library, "library_of", lambda source, dtype: kernels)
    torch.manual_seed(0)
    return request.param


def assert_near(got, expected, dtype, factor=1):
    assert (got.double() - expected).norm() <= factor * TOLERANCE[dtype] * expected.norm()


def assert_same_function(ours, reference, inputs, dtype, factor=1):
    """Compare the result, and the gradient of each input."""
    rounded = [tensor.to(dtype).requires_grad_() for tensor in inputs]
    exact = [tensor.detach().double().requires_grad_() for tensor in rounded]
    got = ours(*rounded)
    expected = reference(*exact)
    assert_near(got, expected, dtype, factor)
    upstream = torch.randn(got.shape).to(got.dtype)
    gradients = torch.autograd.grad(got, rounded, upstream)
    exact_gradients = torch.autograd.grad(expected, exact, upstream.double())
    for gradient, exact_gradient in zip(gradients, exact_gradients, strict=True):
        assert_near(gradient, exact_gradient, dtype, factor)


def test_products_of_any_shape_are_right_and_write_nothing_else(dtype):
    kernels = library.kernels_for(dtype)
    rng = random.Random(0)
    shapes = [[rng.randint(1, 140) for _ in range(3)] for _ in range(40)]
    for rows, depth, columns in [*shapes, (1, 1, 1), (800, 5, 70), (7, 4101, 33)]:
        left = torch.randn(rows, depth).to(dtype)
        right = torch.randn(depth, columns).to(dtype)
        bias = torch.randn(columns).to(dtype)
        expected = 1 + 0.5 * left.double() @ right.double() + bias
        for operands in (
            (as_left(left), right),
            (
                transposed(kernels, left.T.clone(memory_format=torch.contiguous_format)),
                right.T.contiguous().T,
            ),
        ):
            frame = torch.ones(rows + 1, columns + 1)
            multiply(kernels, *operands, frame[:-1, :-1], adds=True, scale=0.5, bias=bias)
            assert_near(frame[:-1, :-1], expected, torch.float32)
            assert frame[-1].eq(1).all() and frame[:, -1].eq(1).all()


def test_layers_and_their_gradients_are_right(dtype):
    x = torch.randn(2, 37, 75)
    assert_same_function(
        lambda *inputs: layers._Linear.apply(*inputs, dtype),
        F.linear,
        [x, torch.randn(41, 75), torch.randn(41)],
        dtype,
    )
    assert_same_function(
        lambda x, weight: layers._RmsNorm.apply(x, weight, 0.1),
        lambda x, weight: F.rms_norm(x, weight.shape, weight, 0.1),
        [x, torch.randn(75)],
        dtype,
    )
    for function in (F.silu, torch.nn.GELU("tanh")):
        activation = layers.find_activation(function)
        assert_same_function(
            lambda gate, up, activation=activation: layers._GatedActivation.apply(
                gate, up, activation
            ),
            lambda gate, up, function=function: function(gate) * up,
            [torch.cat([x, 100 * x]), torch.randn(4, 37, 75)],
            dtype,
        )
    assert layers.find_activation(F.gelu) is None


def random_calls(rng, count, longest, vocabulary=8):
    """Return calls that branch off one another anywhere, and some that share nothing."""
    texts = [[]]
    for _ in range(count):
        parent = rng.choice(texts)
        stem = parent[: rng.randint(0, len(parent))]
        texts.append(stem + rng.choices(range(2, vocabulary), k=rng.choice([2, 3, longest])))
    calls = []
    for text in texts[1:]:
        cut = rng.randint(1, len(text) - 1)
        calls.append(tiny.call(text[:cut], text[cut:], [-3.0] * (len(text) - cut)))
    return calls


def dense_attention(queries, keys, values, spans, scale, window, softcap):
    mask = torch.full((len(queries), len(keys)), -torch.inf)
    for path, new in spans:
        for length in range(len(path) - new + 1, len(path) + 1):
            mask[path[length - 1], path[:length][-(window or length) :]] = 0
    repeats = queries.shape[1] // keys.shape[1]
    scores = torch.einsum("qhd,khd->hqk", queries, keys.repeat_interleave(repeats, 1)) * scale
    if softcap:
        scores = torch.tanh(scores / softcap) * softcap
    weights = (scores + mask).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, values.repeat_interleave(repeats, 1))


@pytest.mark.parametrize(
    ("heads", "key_heads", "key_dim", "value_dim", "window", "softcap"),
    [(3, 1, 64, 64, None, None), (2, 2, 10, 6, 150, 2.0), (4, 2, 80, 80, 3, None)],
)
def test_attention_is_right_on_random_trees(
    dtype, heads, key_heads, key_dim, value_dim, window, softcap
):
    (pack,) = pack_calls(random_calls(random.Random(key_dim), 9, 140), 10**6, branching=True)
    tokens = len(pack.tokens)
    sizes = [(heads, key_dim), (key_heads, key_dim), (key_heads, value_dim)]
    assert max(len(span.path) for span in pack.spans) > 128
    assert_same_function(
        lambda *inputs: CompiledAttention(pack.spans).attend(*inputs, 0.2, window, softcap),
        lambda *inputs: dense_attention(*inputs, pack.spans, 0.2, window, softcap),
        [torch.randn(tokens, *size) for size in sizes],
        dtype,
    )


def test_the_fused_head_is_right_over_several_blocks_of_the_vocabulary(dtype):
    rows = np.array([0, 0, 0, 2, 3, 6, 6])
    targets = np.array([5, 5, 2300, 1023, 1024, 0, 2048])

    def ours(states, weight):
        layer = torch.nn.Module()
        layer.weight = weight
        return head.fused_logprobs(layer, states, rows, targets, 0.7)[:, 0]

    def reference(states, weight):
        return (states @ weight.T / 0.7).log_softmax(-1)[rows, targets]

    assert_same_function(ours, reference, [torch.randn(7, 33), torch.randn(2301, 33)], dtype, 2)


@pytest.mark.parametrize("dtype", [torch.float32], indirect=True)
def test_a_draw_is_the_token_at_its_place_in_the_cumulative_distribution(dtype):
    logits = 3 * torch.randn(200, 5003)
    logits[:, ::3] = -torch.inf
    draws = [0.0, 1 - 2**-53, *np.random.default_rng(0).random(198)]
    probabilities = logits.double().softmax(-1)
    cumulative = F.pad(probabilities.cumsum(-1), (1, 0))
    for row, drawn in enumerate(sample(logits, [Sampling()] * 200, draws)):
        before, after = cumulative[row, drawn.token : drawn.token + 2]
        assert before - 1e-6 <= 1 - draws[row] <= after + 1e-6
        assert drawn.logprob == pytest.approx(
            probabilities[row, drawn.token].log().item(), abs=1e-5
        )
    greedy = sample(logits, [Sampling(0)] * 200, draws)
    assert [drawn.token for drawn in greedy] == logits.argmax(-1).tolist()


def family_model(family, **changes):
    options = {
        "gemma2": {"sliding_window": 40, "attn_logit_softcapping": 2.0},
        "gemma3_text": {
            "sliding_window": 40,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        "mistral": {"sliding_window": 40},
        "phi3": {"partial_rotary_factor": 0.5},
        "smollm3": {"no_rope_layer_interval": 2},
    }
    model = tiny.model(family, **options.get(family, {}) | changes)
    for name, parameter in model.named_parameters():
        if "bias" in name or "norm" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def assert_samples_as_stock(model, tolerance=1e-4, **options):
    assert check_parity(model).why_not_dense_step is None
    context = random.Random(0).choices(range(2, 40), k=135)
    requests = [Request(context[: 135 - seed // 2], 4 + seed, seed) for seed in range(5)]
    for done in tiny.finish(tiny.engine(model, end_tokens=(), **options), requests):
        expected = tiny.stock_logprobs(model, done.request.context, done.tokens)
        assert done.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_dense_family_is_sampled_as_transformers_computes_it(family):
    assert_samples_as_stock(family_model(family))


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_the_compiled_step_applies_an_adapter(family):
    config = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules="all-linear", init_lora_weights=False
    )
    model = peft.get_peft_model(family_model(family), config).eval()
    assert_samples_as_stock(model)


def test_an_adapter_that_the_compiled_step_lacks_keeps_transformers_forward():
    config = peft.LoraConfig(r=2, target_modules="all-linear", use_dora=True)
    parity = check_parity(peft.get_peft_model(tiny.model(), config).eval())
    assert parity.tree
    assert "not a plain LoRA" in parity.why_not_dense_step


def test_the_start_up_check_catches_a_family_that_is_described_wrongly(monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "llama", families.Family(norm_offset=0.1))
    assert "logits differ" in check_parity(tiny.model()).why_not_dense_step


def test_an_mlp_that_also_clamps_is_left_as_it_is():
    model = tiny.model()
    plain, clamped = (layer.mlp for layer in model.model.layers)

    class Clamped(type(clamped)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=7)) * self.up_proj(x))

    clamped.__class__ = Clamped
    layers.use_compiled_layers(model, [])
    assert "forward" in vars(plain)
    assert "forward" not in vars(clamped)


@pytest.mark.slow
def test_a_random_tree_of_thousands_of_tokens_has_the_gradient_of_plain_transformers():
    model = tiny.model("qwen3", max_position_embeddings=8192, initializer_range=0.05)
    calls = random_calls(random.Random(1), 8, 1300)
    assert max(len(call.context + call.tokens) for call in calls) > 2000
    groups = [tiny.group([(float(number % 3), [call]) for number, call in enumerate(calls)])]
    expected = naive_gradient(copy.deepcopy(model), groups)
    assert_same(applied_gradient(tiny.learner(model, max_grad_norm=1e9), groups)[0], expected)


def test_results_do_not_depend_on_the_number_of_threads(monkeypatch):
    def results(threads):
        monkeypatch.setattr(program, "_threads_for", lambda elements: threads)
        model = tiny.model(num_hidden_layers=1)
        requests = [Request([0, 5, 6], 2, seed) for seed in range(5)]
        logprobs = [done.logprobs for done in tiny.finish(tiny.engine(model), requests)]
        calls = random_calls(random.Random(0), 6, 140)
        groups = [tiny.group([(float(number), [call]) for number, call in enumerate(calls)])]
        gradient, _ = applied_gradient(tiny.learner(model), groups)
        return logprobs, {name: tensor.tolist() for name, tensor in gradient.items()}

    assert results(1) == results(2) == results(5)


def test_a_cached_library_that_was_cut_short_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    source = tmp_path / "answer.cpp"
    source.write_text('extern "C" __attribute__((visibility("default"))) int answer() {return 7;}')
    compile_and_load(source, torch.float32, instruction_set())
    # The loaded file is in use, so the damage is done to a copy.
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "second"))
    (cached,) = (tmp_path / "second").rglob("*.so")
    whole_size = cached.stat().st_size
    os.truncate(cached, whole_size // 2)
    assert compile_and_load(source, torch.float32, instruction_set()).answer() == 7
    assert cached.stat().st_size == whole_size


def test_the_kernels_fit_a_small_stack():
    groups = varied_groups()
    usual_size = threading.stack_size(256 * 1024)
    try:
        with ThreadPoolExecutor(1) as pool:
            learner = tiny.learner(tiny.model(), max_grad_norm=1e9)
            gradient, _ = pool.submit(applied_gradient, learner, groups).result()
    finally:
        threading.stack_size(usual_size)
    assert_same(gradient, naive_gradient(tiny.model(), groups))
