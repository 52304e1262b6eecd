"""Every row of the table of conflicts is met by a command, and the manual shows the table."""

from pathlib import Path

import pytest

import treadle
from treadle.config import combinations_page
from treadle.config.compatibility import Scope, conflicts_in
from treadle.config.recipe import EvalRecipe
from treadle.config.tasks import tasks_of
from treadle.launch.first_checks import check_run_settings
from treadle.launch.recipes import load_recipes

ROWS = [{"prompt": "say a", "answer": "a"}]
ON_ROWS = {"data": ROWS, "reward": "exact"}
TASK = {"task": "game.py:play", "reward": []}
POLICIES = {**TASK, "model": "org/model", "policies": {"rival": {}}}
LISTEN = {"listen": "127.0.0.1:7000"}
PUBLIC = {"listen": "192.0.2.1:7000"}
PEERS = {"peers": ["http://127.0.0.1:7000"]}
PROVIDER = {"base_url": "http://127.0.0.1:9/v1"}
LEARN = {"learn": True, "out": "run"}
PLAYING = {"env": "CartPole-v1"}
PACED = {**PLAYING, "control_rate": 10}
LOGGED = {"algorithm": "bc", "data": "log.csv"}


def play(episode, row):
    return 0.0


# For each scope, settings that one of its rows refuses. None of them gets as far as its inputs.
EXAMPLES = {
    Scope.TRAINING: [
        {"learners": 1, "cluster": {"reward_cpus": 1}},
        {"workers": 1, "device": "cuda:0"},
        {"workers": 1, "device": "mps"},
    ],
    Scope.LANGUAGE: [
        {"quantize": "4bit", "learners": 2},
        {"optimiser_state": "host", "learners": 2},
        {"inline": True, "workers": 1},
        {"steps": 1, "epochs": 1},
        {"inline": True, "command": "agent"},
        {"engine": "vllm", "deterministic": True},
        {"workers": 1, "cluster": {"worker_gpus": 2}},
        {**POLICIES, "policies": {"rival": {"algorithm": "sft"}}},
        {"model": "org/model", "policies": {"rival": {}}},
        {**POLICIES, "deterministic": True},
        {"publish_every": 3, "staleness": 1},
        {"publish_every": 2, "staleness": 1},
        {"verify": True},
        {"remote": {"timeout": 1}},
        {**LISTEN, "deterministic": True},
        {**LISTEN, "algorithm": "sft"},
        {**LISTEN, "command": "agent"},
        {**LISTEN, **TASK, "task": play},
        {**LISTEN, **POLICIES, "policies": {"rival": {"model": "theirs", **PROVIDER}}},
        {**LISTEN, "sampling": "scope_rl"},
        {**LISTEN, **TASK, "verify": True},
        {**PUBLIC, **TASK},
        {**LISTEN, "verify": True, "eval": {"top_k": 5}},
        {**PUBLIC, "eval": {"top_p": 0.9}},
        PUBLIC,
        {"tls_key": "key.pem"},
        {"eval_every": 2, "holdout": 0},
        {"keep_best": "eval_reward", "holdout": 0},
        {"tasks": {"first": {"data": ROWS}}},
        {"top_k": 5, "candidates": 8},
        {"top_p": 0.9, "engine": "vllm"},
        {**LISTEN, "verify": True, "top_k": 5},
        {**PUBLIC, "plain_http": True, "top_p": 0.9},
        {**TASK, "credit": {"duration_cap": 2}, "deterministic": True},
        {**POLICIES, "reuse": "spec_rl"},
        {**PEERS, "deterministic": True},
        {**PEERS, "algorithm": "sft"},
        {**PEERS, **TASK},
        {**PEERS, "prompts_per_step": 1},
        {"share_at": PUBLIC["listen"]},
    ],
    Scope.LEARNER: [
        {"algorithm": "sft", "kl_coef": 0.1},
        {"critic_lr": 1e-3},
        {"loss": "dppo", "correction": "mask"},
        {"group_size": 1},
        {"minibatches": 9},
        {"teacher": "org/teacher"},
        {"advantage": "none"},
        {"reuse": "replay", "prompts_per_step": 1},
        {"critic_attention": False},
        {"sampling": "cross_policy", "deterministic": True},
        {"reuse": "spec_rl", "select": "drop_solved"},
        {"reuse": "spec_rl", "engine": "vllm"},
    ],
    Scope.EARLIER_STAGE: [POLICIES, LISTEN, {"quantize": "4bit"}],
    Scope.SCORING: [
        {**POLICIES, "quantize": "4bit"},
        {**POLICIES, "engine": "sglang"},
        {**TASK, "prompt_column": "text"},
        {"max_turns": 2},
        {"max_calls": 2},
    ],
    Scope.MODEL: [{"lora": {"alpha": 8}}, {"engine": "vllm", "device": "cuda:1"}],
    Scope.EVALUATION: [
        {"provider_model": "theirs"},
        {**PROVIDER, "engine": "vllm"},
        {**PROVIDER, "top_k": 5},
    ],
    Scope.SERVING: [
        {"learn": True},
        {**LEARN, "group_size": 8},
        {**LEARN, "workers": 1},
        {**LEARN, "engine": "vllm"},
        {"tolerance": 0.1},
        {**LEARN, **PEERS},
    ],
    Scope.CONTROL: [
        {**PLAYING, "device": "mps"},
        {**PLAYING, "learners": 2, "tensor_parallel": 2},
        {**PLAYING, "steps": 1, "env_steps": 100},
        {**PLAYING, "cluster": {"worker_gpus": 2}},
        {**PLAYING, "cluster": {"reward_cpus": 1}},
        {**PLAYING, "tau": 0.1},
        {**PLAYING, "algorithm": "dqn", "privileged": "state"},
        {**PLAYING, "algorithm": "sac", "data": "minari", "cost_limit": 0},
        {**PLAYING, "atari": True, "cost_limit": 0},
        {**PLAYING, "smoothness": 0.1, "recurrent": True},
        {"algorithm": "bc"},
        {**LOGGED, "workers": 1},
        {"algorithm": "sac", "data": "minari"},
        {**LOGGED, "frame_stack": 2},
        {**PACED, "deterministic": True},
        {**PACED, "learners": 2},
        {**PACED, "staleness": 1},
        {**PACED, "cohorts": 2},
        {**PLAYING, "algorithm": "sac", "action_range": [-1, 1]},
        {**LOGGED, "video": True},
        {**LOGGED, "eval_every": 2},
        {**PLAYING, "eval_every": 2, "eval_episodes": 0},
        {**LOGGED, "reward_threshold": 1},
        {**LOGGED, "keep_best": "eval_reward"},
        {**PLAYING, "keep_best": "eval_reward", "eval_episodes": 0},
        {**PLAYING, "algorithm": "mrq", "privileged": "state"},
    ],
}
ROWS_WITH_EXAMPLES = []
for scope in Scope:
    pairs = zip(conflicts_in(scope), EXAMPLES[scope], strict=False)
    for number, (conflict, example) in enumerate(pairs):
        ROWS_WITH_EXAMPLES.append(
            pytest.param(scope, conflict, example, id=f"{scope.name}-{number}")
        )


def command_and_subject(scope, example, model):
    """Return the command that checks a scope, and what that checks the scope's rows against."""
    if scope is Scope.SERVING:
        return lambda: treadle.serve(model, **example), example
    if scope is Scope.EVALUATION:
        settings = ON_ROWS | example
        return lambda: treadle.evaluate(model, **settings), EvalRecipe(**settings)

    settings = example if scope is Scope.CONTROL else ON_ROWS | example
    if scope is Scope.MODEL:
        settings |= {"model": model, "inline": True}
    (recipe,) = load_recipes(None, settings).values()
    if scope is Scope.EARLIER_STAGE:
        settings |= {"stages": [{}, {}]}
    return lambda: treadle.check(**settings), recipe


@pytest.mark.parametrize(("scope", "conflict", "example"), ROWS_WITH_EXAMPLES)
def test_a_command_refuses_each_row_with_its_reason(scope, conflict, example, model_folder):
    Path("minari/data").mkdir(parents=True)
    Path("minari/data/metadata.json").touch()
    command, subject = command_and_subject(scope, example, model_folder)
    assert conflict.first.is_in(subject)
    assert conflict.second.is_in(subject)
    with pytest.raises(treadle.UserError) as refusal:
        command()
    assert str(refusal.value) == conflict.message(subject)


@pytest.mark.parametrize("scope", Scope)
def test_every_row_has_an_example(scope):
    assert len(EXAMPLES[scope]) == len(conflicts_in(scope))


def test_a_message_names_the_setting_and_the_value_that_it_refuses():
    with pytest.raises(treadle.UserError, match=r"^tau does not apply to ppo\. .* from sac, td3"):
        treadle.check(**PLAYING, tau=0.1)


def test_a_policys_own_conflict_is_refused_under_its_name():
    policies = {"rival": {"minibatches": 9}}
    with pytest.raises(treadle.UserError, match=r"^policies\.rival: minibatches cannot"):
        treadle.check(**ON_ROWS | POLICIES | {"policies": policies})


def test_an_empty_text_counts_as_not_set():
    with pytest.raises(treadle.UserError, match="only a teacher to learn from"):
        treadle.check(data=ROWS, algorithm="distill", teacher="")
    (recipe,) = load_recipes(None, ON_ROWS | {"teacher": "", "tls_key": ""}).values()
    check_run_settings(recipe)


def test_a_task_in_a_mix_needs_no_reward_to_be_distilled():
    tasks = {"a": {"data": ROWS, "task": play}}
    (recipe,) = load_recipes(
        None, {"algorithm": "distill", "teacher": "org/model", "tasks": tasks}
    ).values()
    assert tasks_of(recipe)["a"].task is play


def test_evaluating_what_is_no_path_is_refused_by_name():
    with pytest.raises(treadle.UserError, match="model cannot be"):
        treadle.evaluate(object(), **ON_ROWS)


def test_the_manuals_page_is_current():
    page = Path(__file__).parents[2] / "docs/combinations.md"
    assert page.read_text() == combinations_page.page(), "Run: make docs"
