"""The time that `treadle check` expects a step and a run to take, each as a range.

The two ends are two ways a run can go. In the quick one, replies are as short as the rows' answers
and most groups teach nothing. In the slow one, every reply runs to the limit.
"""

from collections.abc import Sequence
from os.path import commonprefix
from statistics import fmean
from typing import NamedTuple

from treadle.config.recipe import LanguageRecipe
from treadle.domains.domain_type import Report
from treadle.domains.language.build import ModelPlan
from treadle.domains.language.chat_format import token_count
from treadle.domains.language.inputs import Examples
from treadle.domains.language.prompt_lengths import longest_chat
from treadle.domains.language.run_length import scored_rows, step_range
from treadle.errors import BadRequest, ContextFull
from treadle.lm.model.hardware import Hardware
from treadle.lm.speed import ModelSpeed
from treadle.runtime.groups import TRAIN
from treadle.runtime.system.machine import torch_settings
from treadle.tasks.chat import ChatRequest
from treadle.tasks.data.examples import Example
from treadle.tasks.messages import as_messages

MEASURED_ROWS = 32
# Without answers to go by, short replies are taken to use this share of `max_tokens`.
SHORT_SHARE = 0.25
# Late in a run, about this share of the groups still has something to teach.
LATE_LEARNED_SHARE = 0.2
# A run that learns from the rows' answers samples so many replies to a row.
REPLIES_BESIDE_AN_ANSWER = 2


class TokenCounts(NamedTuple):
    """The mean tokens of a row."""

    # At the start of every prompt. A step computes them once.
    shared: int
    # In the rest of the prompt.
    own: float
    # In the row's answer with its end, if it has one.
    answer: float | None


class Course(NamedTuple):
    """One way that a run can go."""

    replies_per_row: int
    reply_tokens: float
    # The share of the groups that are learned from.
    learned_share: float


def time_report(
    recipe: LanguageRecipe,
    plan: ModelPlan,
    hardware: Hardware,
    examples: Examples,
    task_chat: ChatRequest | None,
) -> Report:
    """Return the estimate under `time`, or nothing if no prompt is known."""
    counts = count_tokens(plan, examples[TRAIN], task_chat)
    if counts is None:
        return {}
    threads = recipe.threads
    if recipe.deterministic and not threads:
        threads = 1
    with torch_settings(threads, deterministic=False):
        speed = ModelSpeed.measure(plan.files, hardware)

    has_adapter = bool(recipe.lora_rank or plan.files.adapter)
    step_counts = step_range(recipe, examples)
    step_times = []
    run_times = []
    for course, steps in zip(_courses(recipe, counts), step_counts, strict=True):
        step_time = step_seconds(recipe, speed, counts, course, has_adapter=has_adapter)
        rows = scored_rows(recipe, examples, steps)
        evaluation_time = _evaluation_seconds(recipe, speed, counts, course, rows)
        step_times.append(step_time)
        run_times.append(steps * step_time + evaluation_time)

    estimate = {"step_seconds": step_times, "steps": step_counts, "run_seconds": run_times}
    return {"time": estimate | {"remarks": _remarks(recipe, is_task=task_chat is not None)}}


def count_tokens(
    plan: ModelPlan, examples: Sequence[Example], task_chat: ChatRequest | None
) -> TokenCounts | None:
    """Render rows from all over the data. A task's rows count as the first prompt that it wrote."""
    renderer = plan.renderer
    prompts = []
    answers = []
    for example in examples[:: max(1, len(examples) // MEASURED_ROWS)]:
        try:
            chat = task_chat
            if example.prompt:
                chat = longest_chat(renderer, example, is_transcript=plan.imitates)
            if chat:
                prompts.append(renderer.render(chat).tokens)
        except (BadRequest, ContextFull):
            # The run skips such a row too.
            continue
        if plan.imitates:
            answers.append(as_messages(example.prompt)[-1]["content"])
        elif example.prompt and example.answer is not None:
            answers.append(example.reference_text())
    if not prompts:
        return None

    shared = 0
    if min(prompts) != max(prompts):
        shared = len(commonprefix(prompts))  # noqa: RUF071 (they are not paths)
    answer_tokens = None
    if answers:
        answer_tokens = 1 + fmean(token_count(renderer, answer) for answer in answers)
    return TokenCounts(shared, fmean(map(len, prompts)) - shared, answer_tokens)


def _courses(recipe: LanguageRecipe, counts: TokenCounts) -> list[Course]:
    """Return the quick course and the slow one."""
    if recipe.algorithm == "sft":
        return [Course(1, counts.answer or 1, learned_share=1)] * 2
    replies = recipe.group_size
    short = SHORT_SHARE * recipe.max_tokens
    # With `math`, the answer is only the end of a reply.
    if counts.answer and "math" not in recipe.reward:
        short = min(counts.answer, recipe.max_tokens)
        if "answers" in recipe.supervise:
            replies = min(replies, REPLIES_BESIDE_AN_ANSWER)
    quick = Course(replies, short, LATE_LEARNED_SHARE)
    slow = Course(replies, recipe.max_tokens, learned_share=1)
    return [quick, slow]


def step_seconds(
    recipe: LanguageRecipe,
    speed: ModelSpeed,
    counts: TokenCounts,
    course: Course,
    *,
    has_adapter: bool,
) -> float:
    """Return the time to sample a step's replies and to learn from them."""
    rows = recipe.prompts_per_step
    prompt_tokens = counts.shared + rows * counts.own
    if recipe.algorithm == "sft":
        tokens = prompt_tokens + rows * course.reply_tokens
        return recipe.update_epochs * speed.learning_seconds(tokens, has_adapter=has_adapter)

    replies = rows * course.replies_per_row
    sampling = speed.sampling_seconds(prompt_tokens, replies, course.reply_tokens)
    tokens = course.learned_share * (prompt_tokens + replies * course.reply_tokens)
    learning = recipe.update_epochs * speed.learning_seconds(tokens, has_adapter=has_adapter)
    # The reference model of a KL penalty reads the same tokens.
    if recipe.kl_coef:
        learning += tokens * speed.token_seconds
    return sampling + learning


def _evaluation_seconds(
    recipe: LanguageRecipe, speed: ModelSpeed, counts: TokenCounts, course: Course, rows: int
) -> float:
    if not rows:
        return 0.0
    prompt_tokens = counts.shared + rows * counts.own
    return speed.sampling_seconds(prompt_tokens, rows * recipe.eval.samples, course.reply_tokens)


def _remarks(recipe: LanguageRecipe, *, is_task: bool) -> list[str]:
    """Name what the estimate leaves out."""
    remarks = []
    if is_task:
        remarks.append("It counts one model call in each episode, and none of the task's own time.")
    _, most_workers = recipe.worker_range
    if most_workers or recipe.listen or recipe.has_server:
        remarks.append("It is for one process with the built-in engine, without any workers.")
    return remarks
