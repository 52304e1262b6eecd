import copy

import pytest
import runs
import tiny
import torch
from gradients import applied_gradient, naive_gradient, varied_groups

import treadle
from treadle.lm.engine import tree_cache
from treadle.lm.engine.graphs import Capturer
from treadle.lm.engine.requests import Request, Sampling
from treadle.lm.model.attention import flash
from treadle.lm.model.compute_paths import choose_paths
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.parity import check_parity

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
    assert all(flash.agrees_with_tiles(device, dim) for dim in (8, 64, 128))


def test_a_flash_kernel_that_aligns_otherwise_is_not_used(stand_ins, monkeypatch):
    right = flash.varlen_attn
    monkeypatch.setattr(
        flash, "varlen_attn", lambda *args, **kw: right(*args, **kw | {"window_size": (-1, 1)})
    )
    assert not flash.agrees_with_tiles(torch.device("cpu"), 8)
    assert "failed a probe" in paths_of(tiny.model()).flash.why_not


def test_flash_attention_and_graphs_are_chosen_unless_scores_are_capped(device):
    plain, capped = (paths_of(tiny.model(name).to(device)) for name in ("llama", "gemma"))
    assert (plain.flash.why_not, plain.cuda_graphs.why_not) == (None, None)
    # With transformers 5.17, Gemma 2 fails the parity check first.
    has_tree = check_parity(tiny.model("gemma")).tree
    assert (
        "caps its attention scores" if has_tree else "its own attention"
    ) in capped.flash.why_not
    assert not capped.cuda_graphs.is_on


@pytest.mark.parametrize("architecture", MODELS)
@pytest.mark.parametrize("is_large", [False, True])
def test_the_gradient_through_flash_attention(device, architecture, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(flash, "MAX_CALL_KEYS", 40)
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


@pytest.mark.parametrize("architecture", MODELS)
@pytest.mark.slow
def test_decoding_replays_few_graphs_while_the_cache_grows_and_weights_change(
    device, architecture, monkeypatch
):
    captures, capture = [], Capturer.capture
    monkeypatch.setattr(Capturer, "capture", lambda *args: captures.append(1) or capture(*args))
    monkeypatch.setattr(tree_cache, "FIRST_CAPACITY", 128)
    (dtype, tolerance), stock = precision(device), tiny.model(architecture, **MODELS[architecture])
    engine = tiny.engine(copy.deepcopy(stock).to(device), dtype=dtype, end_tokens=())
    for step in (1, 2):
        requests = [
            Request([*PROMPT, 20 + seed % 2], 30 + 3 * seed, seed, Sampling(1 + seed % 2))
            for seed in range(10)
        ]
        for done in tiny.finish(engine, requests):
            expected = tiny.stock_logprobs(
                stock, done.request.context, done.tokens, done.request.sampling.temperature
            )
            assert (expected - torch.tensor(done.logprobs)).abs().mean() < tolerance
        for parameter in stock.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        engine.load(tiny.publish(stock, step, dtype))
    assert 2 <= len(captures) < 40  # of 114 passes


def test_a_model_that_no_graph_can_hold_decodes_without(stand_ins, monkeypatch):
    monkeypatch.setattr(Capturer, "run_without_syncing", lambda *_: None)
    monkeypatch.setattr(Capturer, "capture", lambda *_: pytest.fail("it was captured"))
    (done,) = tiny.finish(
        tiny.engine(model := tiny.model(), end_tokens=()), [Request(PROMPT, 20, 0)]
    )
    assert tiny.stock_logprobs(model, PROMPT, done.tokens).tolist() == pytest.approx(
        done.logprobs, abs=1e-4
    )
    (notice,) = done.notices
    assert "without CUDA graphs" in notice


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
