import copy
import random

import pytest
import runs
import tiny
import torch
from families import FAMILIES, model_of
from gradients import applied_gradient, naive_gradient, varied_groups

import treadle
from treadle.lm.engine import gpu_runner, graphs, trie
from treadle.lm.engine.engine import LocalEngine
from treadle.lm.engine.graphs import Capturer
from treadle.lm.engine.lookahead import LookaheadEngine
from treadle.lm.engine.requests import Request, Sampling
from treadle.lm.model.attention import flash, paged
from treadle.lm.model.compute_paths import choose_paths
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.parity import check_parity
from treadle.runtime.weights import Weights

PROMPT = [0, 5, 6, 7, 8, 9, 10]
MODELS = {"llama": {}, "mistral": {"sliding_window": 5}}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def precision(device):
    """The flash kernel has no float32. The stand-in does, which makes for a sharper test."""
    return (torch.bfloat16, 0.05) if device.type == "cuda" else (torch.float32, 1e-4)


def paths_of(model):
    dtype, _ = precision(model.device)
    return choose_paths(model, check_parity(model), Hardware(model.device, dtype))


def test_the_flash_kernel_agrees_with_tiles(device):
    assert all(flash.agrees_with_tiles(device, torch.bfloat16, dim) for dim in (8, 64, 128))


def test_a_flash_kernel_that_aligns_otherwise_is_not_used(stand_ins, monkeypatch):
    right = flash.varlen_attn
    monkeypatch.setattr(
        flash, "varlen_attn", lambda *args, **kw: right(*args, **kw | {"window_size": (-1, 1)})
    )
    assert not flash.agrees_with_tiles(torch.device("cpu"), torch.float32, 8)
    assert "failed a probe" in paths_of(tiny.model()).flash.why_not


def test_paged_attention_is_chosen_and_so_is_flash_unless_scores_are_capped(device):
    plain, capped = (paths_of(tiny.model(name).to(device)) for name in ("llama", "gemma"))
    assert (plain.flash.why_not, plain.paged.why_not) == (None, None)
    # With transformers 5.17, Gemma 2 fails the parity check first.
    has_tree = check_parity(tiny.model("gemma")).tree
    assert (
        "caps its attention scores" if has_tree else "its own attention"
    ) in capped.flash.why_not
    assert capped.paged.is_on == has_tree


@pytest.mark.parametrize("architecture", MODELS)
@pytest.mark.parametrize("is_large", [False, True])
def test_the_gradient_through_flash_attention(device, architecture, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(flash, "LEAST_CALL_KEYS", 40)
        monkeypatch.setattr(flash, "CALL_KEYS_PER_TOKEN", 0)
        monkeypatch.setattr(flash, "KEPT_KEYS_PER_TOKEN", 0)
    (dtype, tolerance), groups = precision(device), varied_groups()
    model = tiny.model(architecture, initializer_range=0.1, **MODELS[architecture])
    expected = naive_gradient(copy.deepcopy(model), groups)
    settings = {"max_grad_norm": 1e9, "activation_tokens": 0 if is_large else 999}
    gradient, _ = applied_gradient(tiny.learner(model.to(device), dtype=dtype, **settings), groups)
    got, want = (
        torch.cat([each[name].cpu().flatten() for name in expected])
        for each in (gradient, expected)
    )
    assert (got - want).norm() < tolerance * want.norm()


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(1) or function(*args))
    return calls


def assert_sampled_from(stock, generations, tolerance):
    for done in generations:
        temperature = done.request.sampling.temperature
        expected = tiny.stock_logprobs(stock, done.request.context, done.tokens, temperature)
        assert (expected - torch.tensor(done.logprobs)).abs().mean() < tolerance
        assert not any("CUDA graphs" in notice for notice in done.notices)


@pytest.mark.parametrize("architecture", MODELS)
def test_one_graph_serves_all_lengths_and_outlives_sleeps_and_versions(
    device, architecture, monkeypatch
):
    captures = count_calls(monkeypatch, Capturer, "capture")
    passes = count_calls(monkeypatch, graphs.GraphCache, "run")
    (dtype, tolerance), stock = precision(device), tiny.model(architecture, **MODELS[architecture])
    trained = copy.deepcopy(stock).to(device)
    engine = tiny.engine(trained, dtype=dtype, end_tokens=(), prepacks=False)
    learner, weights = tiny.learner(trained, dtype=dtype), Weights(dtype)
    for step in (1, 2):
        weights.share(step, learner.sampling_weights())
        engine.load(weights.get())
        requests = [
            Request([*PROMPT, 20 + seed], 10 + seed, seed, Sampling(1 + seed % 2))
            for seed in range(6)
        ]
        assert_sampled_from(stock, tiny.finish(engine, requests), tolerance)
        for ours, theirs in zip(trained.parameters(), stock.parameters(), strict=True):
            theirs.data += 0.05 * torch.randn_like(theirs)
            ours.data.copy_(theirs)
    # The longest reply needs 14 passes after its prompt's, and running ahead wastes none.
    assert (len(captures), len(passes)) == (1, 2 * 14)


@pytest.mark.parametrize("family", ["gemma", "experts", "qwen3_5_text", "lfm2", "gpt_oss"])
def test_requests_that_come_and_go_under_a_small_cache(device, family, monkeypatch):
    monkeypatch.setattr(trie, "FIRST_CAPACITY", 16)
    monkeypatch.setattr(paged, "FIRST_TABLE_WIDTH", 16)
    monkeypatch.setattr(tiny, "PREFILL_TOKENS", 9)
    captures = count_calls(monkeypatch, Capturer, "capture")
    dtype, tolerance = precision(device)
    stock = model_of(family) if family in FAMILIES else tiny.model(family)
    if not check_parity(stock).tree:
        pytest.skip("this version of transformers keeps the family off the fast path")
    engine = tiny.engine(copy.deepcopy(stock).to(device), dtype=dtype, cache_tokens=150)
    rng, generations = random.Random(family), []
    for seed in range(14):
        earlier = rng.choice(generations) if generations else None
        stem = earlier.request.context + earlier.tokens if earlier else PROMPT
        context = stem[: rng.randint(1, 30)] + rng.choices(range(4, 8), k=rng.choice([0, 1, 12]))
        generations.append(engine.generate(Request(context, rng.randint(1, 12), seed)))
        for _ in range(rng.randint(0, 4)):
            engine.step()
        if seed == 9:
            engine.sleep()
    tiny.finish(engine, [])
    # In 16 bits, a token may go to another expert than in the reference.
    assert_sampled_from(stock, generations, tolerance if dtype == torch.float32 else 0.3)
    assert captures


def test_running_ahead_changes_no_token_and_no_route(stand_ins):
    model = tiny.model("experts")
    requests = [Request([*PROMPT, 20 + seed], 9, seed) for seed in range(4)]
    options = {"experts": check_parity(model).experts}
    ahead = tiny.engine(model, **options)
    plain = tiny.engine(model, **options, engine_class=type("Plain", (LocalEngine,), {}))
    assert isinstance(ahead, LookaheadEngine)
    for one, other in zip(tiny.finish(ahead, requests), tiny.finish(plain, requests), strict=True):
        assert one.tokens == other.tokens
        assert len(one.routes) == len(PROMPT) + len(one.tokens)
        assert (one.routes == other.routes).all()


def test_a_reply_that_retraces_cached_tokens_wastes_no_pass(stand_ins, monkeypatch):
    engine, request = tiny.engine(tiny.model(), end_tokens=()), Request(PROMPT, 10, 0)
    (first,) = tiny.finish(engine, [request])
    passes = count_calls(monkeypatch, graphs.GraphCache, "run")
    (again,) = tiny.finish(engine, [request])
    assert again.logprobs == pytest.approx(first.logprobs, abs=1e-5)
    assert len(passes) == 10


def test_the_engine_with_tritons_own_kernels(interpreted, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the other tests run them on the GPU")
    monkeypatch.setattr(gpu_runner, "MIN_GRAPH_ROWS", 4)
    stock = model_of("gpt_oss")
    engine = tiny.engine(stock, end_tokens=())
    assert isinstance(engine, LookaheadEngine)
    requests = [Request([*PROMPT, 20 + seed], 4, seed) for seed in range(3)]
    assert_sampled_from(stock, tiny.finish(engine, requests), 1e-4)


@pytest.mark.parametrize("cause", ["waits for the GPU", "could not be captured"])
def test_a_model_that_no_graph_can_hold_decodes_without(stand_ins, monkeypatch, cause):
    def refuse(*_):
        raise RuntimeError("operation not permitted when stream is capturing")

    model = tiny.model()
    if cause == "waits for the GPU":
        model.model.norm.register_forward_hook(
            lambda _, __, output: output + 0 * output.sum().item()
        )
    monkeypatch.setattr(Capturer, "capture", refuse)
    (done,) = tiny.finish(tiny.engine(model, end_tokens=()), [Request(PROMPT, 20, 0)])
    expected = tiny.stock_logprobs(model, PROMPT, done.tokens)
    assert done.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    (notice,) = done.notices
    assert "without CUDA graphs" in notice
    assert cause in notice


@needs_gpu
def test_sleep_gives_the_memory_back():
    engine = tiny.engine(tiny.model().cuda(), dtype=torch.bfloat16, end_tokens=())
    asleep = []
    for _ in range(3):
        tiny.finish(engine, [Request(PROMPT, 20, seed) for seed in range(8)])
        awake = torch.cuda.memory_allocated()
        engine.sleep()
        asleep.append(torch.cuda.memory_allocated())
    assert asleep[1] == asleep[2] < awake


@needs_gpu
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.slow
def test_a_whole_run_on_the_gpu(settings, architecture, lora_rank):
    own = {
        "model": tiny.save("tiny", architecture),
        "device": "cuda",
        "dtype": "auto",
        "lora_rank": lora_rank,
    }
    lines = treadle.train(**settings | own).metrics
    assert max(line["logprob_gap"] for line in lines) < 0.1
    assert max(line["grad_norm"] for line in lines) > 0


FEATURES = {
    "staleness": {"staleness": 2, "steps": 6},
    "float32": {"dtype": "float32"},
    "float16": {"dtype": "float16"},
    "moments in main memory": {"optimiser_state": "host"},
    "a KL term and minibatches": {"kl_coef": 0.1, "entropy_coef": 0.01, "minibatches": 2},
    "a critic": {"algorithm": "ppo"},
    "drafts": {"reuse": "spec_rl", "steps": 10},
    "a small cache": {"cache_tokens": 40, "max_tokens": 24},
}


@needs_gpu
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.slow
def test_a_feature_on_the_gpu(settings, feature):
    run = treadle.train(**settings | {"device": "cuda", "dtype": "auto"} | FEATURES[feature])
    gaps = [line["logprob_gap"] for line in run.metrics if line["logprob_gap"] is not None]
    assert max(gaps) < 0.1
    assert max(line["grad_norm"] for line in run.metrics) > 0


@needs_gpu
@pytest.mark.slow
def test_a_deterministic_run_on_the_gpu_resumes_to_the_same_weights(settings):
    settings |= {"device": "cuda", "dtype": "auto", "deterministic": True, "steps": 4}
    whole = treadle.train(**settings | {"out": "whole"})
    treadle.train(**settings | {"steps": 2})
    resumed = treadle.resume("run", steps=4)
    assert runs.same_weights(whole, resumed)


@needs_gpu
@pytest.mark.slow
def test_a_run_from_the_gpu_scores_as_it_did_when_it_is_loaded_again(settings):
    settings |= {"device": "cuda", "dtype": "auto", "eval_data": "held-out.jsonl"}
    run = treadle.train(**settings, keep_best="last")
    assert treadle.evaluate(run)["reward"] == pytest.approx(run.metrics[-1]["eval_reward"])


@needs_gpu
@pytest.mark.parametrize(
    ("algorithm", "env"),
    [
        ("ppo", "CartPole-v1"),
        ("dqn", "CartPole-v1"),
        ("sac", "Pendulum-v1"),
        ("td3", "Pendulum-v1"),
    ],
)
@pytest.mark.slow
def test_a_control_policy_trains_on_the_gpu_and_acts_on_the_cpu(algorithm, env):
    replay = {} if algorithm == "ppo" else {"learning_starts": 64, "replay_size": 1000}
    sizes = {"num_envs": 2, "rollout_steps": 32, "steps": 5, "eval_episodes": 2}
    run = treadle.train(env=env, algorithm=algorithm, device="cuda", out="run", **sizes, **replay)
    assert run.metrics[-1]["grad_norm"] > 0
    assert treadle.evaluate(run, episodes=2)["episodes"] == 2
