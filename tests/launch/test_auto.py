"""The default algorithm, in whole runs of a tiny model."""

import itertools
from collections import defaultdict

import pytest
import runs
import tiny
import torch
import transformers

import treadle
from treadle.config.recipe import LanguageRecipe
from treadle.console.verdict import why_stopped

pytestmark = pytest.mark.slow

ROWS = [{"prompt": f"say {letter}", "answer": letter * 3} for letter in "cdef"]
LONG_ROWS = [row | {"answer": row["answer"] * 10} for row in ROWS]


def only_the_answer(completion, answer):
    return float(completion == answer)


def ends_with_the_answer(completion, answer):
    return float(completion.endswith(answer[-3:]))


def needs_a_format(completion, answer):
    return 0.5 * (answer in completion) + 0.5 * completion.startswith("so:")


def is_not_allowed(completion, answer):
    return float(completion == answer and answer != "ccc")


def after_a_marker(completion, answer):
    return float(completion.split("result:")[-1].strip() == answer)


def outside_tags(completion, answer):
    return float(completion.split("</pad>")[-1].strip() == answer)


def more_inside_tags(completion, answer):
    return (completion == answer) + 2.0 * (f"<pad>{answer}</pad>" in completion)


def shortest(completions):
    return [float(len(text) == min(map(len, completions))) for text in completions]


def train(model, **settings):
    common = {"data": ROWS, "prompts_per_step": 4, "max_tokens": 6, "steps": 1, "inline": True}
    return treadle.train(model=model, dtype="float32", **common | settings)


def groups_of(run):
    groups = defaultdict(list)
    for episode in runs.episodes(run.path):
        groups[episode["step"], episode["row"]].append(episode)
    return groups


def imitated(run):
    episodes = runs.episodes(run.path)
    return sorted(e["completion"] for e in episodes if e["origin"] == "supervised" and e["trained"])


@pytest.mark.parametrize(
    ("given", "algorithm", "lr"),
    [
        ({}, "auto", "auto"),
        ({"lr": 1e-4, "kl_coef": 0.1, "group_size": 4}, "auto", 1e-4),
        ({"loss": "cispo"}, "grpo", None),
        ({"supervise": "relift"}, "grpo", None),
        ({"algorithm": "auto", "loss": "cispo"}, "auto", "auto"),
    ],
)
def test_auto_is_the_default_unless_a_method_is_put_together(given, algorithm, lr):
    recipe = LanguageRecipe(**given)
    assert (recipe.algorithm, recipe.lr) == (algorithm, lr)


def test_a_run_that_would_start_dead_learns_from_the_answers(model_folder):
    run = train(model_folder, reward=only_the_answer, steps=30)
    lines = run.metrics
    assert (lines[0]["reward"], lines[0]["rollouts"], lines[0]["supervised"]) == (0, 8, 4)
    assert max(line["logprob_gap"] for line in lines) < 1e-4
    model = transformers.AutoModelForCausalLM.from_pretrained(run.model_path)
    tokenizer = tiny.tokenizer()
    for row in ROWS:
        prompt = torch.tensor([tokenizer.encode(f"<s>u:{row['prompt']}</s><s>a:")])
        reply = model.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]
        assert tokenizer.decode(reply) == row["answer"] + "</s>"


@pytest.mark.parametrize(("wrong", "right"), [(1, 2), (-1, 0), (0, 100)])
def test_answers_are_imitated_on_any_scale_of_reward(model_folder, wrong, right):
    def reward(completions, answer):
        return [right if text == answer[0] else wrong for text in completions]

    run = train(model_folder, reward=reward, steps=2)
    assert [line["supervised"] for line in run.metrics] == [4, 4]
    answers = [e for e in runs.episodes(run.path) if e["origin"] == "supervised"]
    assert {episode["advantage"] for episode in answers} == {right - wrong}


@pytest.mark.parametrize(
    "reward",
    [
        lambda completion, answer: (1 if answer == "ccc" else 0.3) * (completion == answer),
        lambda completion, answer: -float(completion != answer) - 0.001 * len(completion),
        lambda completion, answer: 1.0 if completion == answer else None,
    ],
    ids=["class weights", "the best is below 0", "only the answer can be judged"],
)
def test_every_answer_is_imitated_under_an_unusual_reward(model_folder, reward):
    assert imitated(train(model_folder, reward=reward)) == ["ccc", "ddd", "eee", "fff"]


def test_an_answer_with_half_marks_is_given_up_once_a_sample_beats_it(sure_model):
    def reward(completion, answer, step):
        is_sample = completion.startswith("1")
        # In step 1 a sample only ties with the answer, and in step 3 it beats it.
        return 0.5 * (completion == answer) + is_sample * {1: 0.5, 3: 0.75}.get(step, 0)

    settings = {"data": [{"prompt": "count", "answer": "ccc"}], "prompts_per_step": 1}
    run = train(sure_model, **settings, reward=reward, steps=4, lr=1e-9)
    assert [line.get("supervised", 0) for line in run.metrics] == [0, 1, 0, 0]


def test_a_group_whose_first_replies_get_no_reward_is_sampled_whole(model_folder):
    rewards = iter([None, None, 0, 0.5, 0, 0, 0, 0])
    settings = {"data": [{"prompt": "a"}], "prompts_per_step": 1, "supervise": []}
    run = train(model_folder, algorithm="auto", reward=lambda completion: next(rewards), **settings)
    assert run.metrics[0]["rollouts"] == 8
    assert run.metrics[0]["grad_norm"] > 0


def test_a_run_is_not_solved_below_its_pass_threshold_and_else_names_what_it_assumed(model_folder):
    rows = [{"prompt": f"say {number}"} for number in range(100)]
    settings = {"data": rows, "reward": lambda completion: 10.0, "max_tokens": 1, "steps": None}
    settings |= {"prompts_per_step": 8, "group_size": 2}
    assumed = train(model_folder, **settings)
    assert (assumed.verdict["stopped"], assumed.verdict["assumed_full_marks"]) == ("solved", 10)
    assert "gets a reward of 10" in why_stopped(assumed.verdict)
    steps = assumed.metrics[-1]["step"]
    given = train(
        model_folder, **settings, pass_threshold=100, on_step=lambda line: line["step"] > steps
    )
    assert given.metrics[-1]["step"] > steps


def test_a_rare_penalty_does_not_make_wrong_replies_count_as_right(model_folder):
    def reward(completion, answer, step, prompt):
        return -20 if (step, prompt) == (2, "say c") else float(completion == answer)

    assert train(model_folder, reward=reward, steps=3).metrics[-1]["supervised"] == 4


def test_a_reward_that_is_always_1_may_not_be_full_marks(model_folder):
    run = train(model_folder, data=[{"prompt": "a"}], reward=lambda completion: 1.0, steps=2)
    assert [line["rollouts"] for line in run.metrics] == [8, 32]


def test_the_rate_does_not_rise_on_a_kl_term_alone(model_folder):
    run = train(model_folder, reward=lambda completion: 0.0, steps=3, kl_coef=0.02)
    assert max(line["lr"] for line in run.metrics) == run.metrics[0]["lr"]


def test_a_requeued_run_keeps_its_algorithm(model_folder):
    train(model_folder, reward="exact", algorithm="grpo", out="run")
    run = train(model_folder, reward="exact", steps=2, out="run", resume=True)
    assert [line["rollouts"] for line in run.metrics] == [32, 32]
    assert not runs.warned(run, "goes on with")


def test_a_reply_is_cut_where_its_beginning_alone_has_full_marks(model_folder):
    def reward(completion):
        words = completion.split()
        return 0.5 if len(words) > 1 else float(completion in right_replies)

    rows = [{"prompt": row["prompt"]} for row in ROWS]
    settings = {"data": rows, "max_tokens": 60, "reward": reward}
    right_replies = set()
    first = train(model_folder, **settings)
    assert imitated(first) == []
    cuts = [e["completion"] for e in runs.episodes(first.path) if e["origin"] == "supervised"]
    right_replies.add(min(cuts, key=lambda text: (len(text.split()), -len(text))))
    assert imitated(train(model_folder, **settings)) == list(right_replies)


def test_only_an_answer_with_full_marks_is_imitated(model_folder):
    run = train(model_folder, data=ROWS[::-1], reward=is_not_allowed)
    assert imitated(run) == ["ddd", "eee", "fff"]
    assert sorted(line for line in map(len, groups_of(run).values())) == [3, 3, 3, 9]


@pytest.mark.parametrize(
    "settings",
    [
        {"reward": ends_with_the_answer},
        {"reward": needs_a_format},
        {"reward": "math", "data": [{"prompt": f"{n}+{n}", "answer": 4321 * n} for n in (1, 2)]},
        {"reward": "exact", "system": "think step by step"},
        {"reward": after_a_marker, "system": "work then write result: and it"},
        {"reward": outside_tags, "system": "use <pad> tags"},
        {"reward": more_inside_tags, "system": "use <pad> tags"},
        {"reward": only_the_answer, "max_tokens": 3},
        {"reward": "f1", "system": "think step by step", "max_tokens": 40, "data": LONG_ROWS},
        {"reward": shortest},
        {"reward": lambda completion: -0.01 * len(completion)},
    ],
)
def test_a_bare_answer_is_not_imitated_where_that_would_harm(model_folder, settings):
    assert imitated(train(model_folder, **settings)) == []


def test_a_model_that_thinks_first_is_not_taught_to_answer_at_once(tmp_path):
    template = tiny.TEMPLATE.replace("<s>a:{% endif %}", "<s>a:<think>{% endif %}")
    tiny.model(vocab_size=264).save_pretrained(tmp_path / "model")
    tiny.byte_tokenizer(template, ["<think>", "</think>"]).save_pretrained(tmp_path / "model")
    assert imitated(train(tmp_path / "model", reward="exact")) == []


def test_a_worked_solution_is_imitated_once_the_whole_group_has_failed(model_folder):
    rows = [
        row | {"solution": f"first one thing and then the other so {row['answer']}"} for row in ROWS
    ]
    run = train(model_folder, data=rows, reward=ends_with_the_answer, max_tokens=48)
    assert imitated(run) == [row["solution"] for row in rows]
    assert run.metrics[0]["rollouts"] == 32


def is_18(completion):
    return float(completion == "18")


def test_branches_find_what_a_sure_model_would_never_sample(sure_model):
    settings = {"data": [{"prompt": "count"}], "prompts_per_step": 1, "reward": is_18}
    stuck = train(sure_model, **settings, algorithm="grpo", steps=3, lr=1e-3)
    assert [line["grad_norm"] for line in stuck.metrics] == [0, 0, 0]

    run = train(sure_model, **settings, steps=30)
    samples, branches = groups_of(run)[1, 0][:2], groups_of(run)[1, 0][2:]
    assert [episode["completion"] for episode in samples] == ["1", "1"]
    assert len({episode["completion"] for episode in branches} - {"1"}) == 4
    assert [episode["completion"] for episode in branches if episode["trained"]] == ["18"]
    # A branch has the policy's own log-probabilities, and does not count towards the reward.
    assert run.metrics[0]["logprob_gap"] < 1e-4
    assert run.metrics[0]["reward"] == 0
    assert (run.metrics[-1]["reward"], run.metrics[-1]["rollouts"]) == (1, 2)


async def counts_to_18_in_turn(episode, row):
    first = await episode.role("first").chat("count")
    episode.role("first").reward = first.text == "1"
    second = await episode.role("second").chat("count")
    return second.text == "18"


def test_a_tasks_branches_repeat_its_earlier_calls_and_change_the_role_that_failed(sure_model):
    run = train(sure_model, data="seeds:1", prompts_per_step=1, task=counts_to_18_in_turn)
    episodes = groups_of(run)[1, 0]
    texts = [[call["text"] for call in episode["calls"]] for episode in episodes]
    assert {first for first, _ in texts} == {"1</s>"}
    assert [second for _, second in texts[:2]] == ["1</s>"] * 2
    assert len({second for _, second in texts[2:]} - {"1</s>"}) == 4
    assert [own[1] for own, episode in zip(texts, episodes, strict=True) if episode["reward"]] == [
        "18</s>"
    ]
    assert run.metrics[0]["grad_norm"] > 0
    assert run.metrics[0]["logprob_gap"] < 1e-4
    assert run.metrics[0]["reward"] == 0


def test_a_branch_is_sampled_where_its_task_asks_something_else_the_next_time(sure_model):
    prompts = iter(["count"] * 2 + ["other"] * 4)

    async def changing(episode, row):
        await episode.chat(next(prompts, "count"))
        return 0

    run = train(sure_model, data="seeds:1", prompts_per_step=1, task=changing)
    branches = groups_of(run)[1, 0][2:]
    assert [episode["prompt"] for episode in branches] == ["other"] * 4
    model = transformers.AutoModelForCausalLM.from_pretrained(sure_model)
    for (call,) in [episode["calls"] for episode in branches]:
        expected = tiny.stock_logprobs(model, call["context"], call["tokens"])
        assert call["logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)


def test_a_reward_on_another_scale_does_not_count_as_solved(model_folder):
    def length(completion):
        return 10.0 + len(completion) + sum(map(ord, completion)) / 100

    run = train(model_folder, data=[{"prompt": "a"}, {"prompt": "b"}], reward=length, steps=4)
    assert run.metrics[-1]["rollouts"] > 16


def test_a_reward_that_takes_a_batch_sees_whole_groups(model_folder):
    sizes = []

    def rank(completions):
        sizes.append(len(completions))
        return [index / 8 for index in range(len(completions))]

    train(model_folder, data=[{"prompt": "a"}], prompts_per_step=1, reward=rank)
    assert sizes == [8]


def test_a_deterministic_run_resumes_to_the_same_weights(sure_model):
    def digits(completion):
        return sum(map(str.isdigit, completion)) / 6

    rows = [{"prompt": "count"}, {"prompt": "count?"}, {"prompt": "a"}]
    settings = {"data": rows, "prompts_per_step": 2, "reward": digits, "staleness": 1}
    settings |= {"deterministic": True, "inline": False}
    whole = train(sure_model, **settings, steps=6, out="whole")
    for steps in (3, 6):
        resumed = train(sure_model, **settings, steps=steps, out="resumed", resume=True)
    rates = [line["lr"] for line in whole.metrics]
    assert [line["lr"] for line in resumed.metrics] == rates
    assert any(first != second for first, second in itertools.pairwise(rates))
    assert runs.same_checkpoints(whole.path, resumed.path)
