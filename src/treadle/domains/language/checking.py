"""All that can be known about a language run without loading its weights."""

from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING, Any

from treadle.config.recipe import LanguageRecipe, Recipe
from treadle.domains.language.inputs import Examples, checked_inputs, imitates, tasks_of
from treadle.domains.language.trials import Trial, described, faults
from treadle.errors import BadRequest, ContextFull, UserError, did_you_mean
from treadle.launch.conflicts import scale_warnings
from treadle.launch.remote.conflicts import describe_verification
from treadle.runtime.groups import TRAIN
from treadle.tasks.data.calls import calls_text
from treadle.tasks.data.examples import Example
from treadle.tasks.data.layouts import to_examples
from treadle.tasks.data.load import load_rows
from treadle.tasks.data.rows import Row
from treadle.tasks.messages import as_messages
from treadle.tasks.settings import DataSettings

if TYPE_CHECKING:
    from treadle.lm.chat.rendering import Renderer


def check_language(resolved: LanguageRecipe, later_stages: Sequence[Recipe] = ()) -> dict[str, Any]:
    """Read the data and try each task's reward. If a model is named, also render a prompt and estimate the memory."""
    warnings = list(scale_warnings(resolved, resolved.prompts_per_step))
    rewards: dict[str, Any] = {}
    has_model = bool(resolved.model or resolved.policies)
    with checked_inputs(resolved, later_stages=later_stages) as (examples, code):
        warnings += examples.notices
        if has_model:  # only then is torch imported
            from treadle.domains.language.methods import checked_methods

            checked_methods(resolved, examples, code)
        trial = Trial(code, resolved.max_calls)
        tried = _first_judged(resolved, examples)
        for task, example in tried.items():
            results = trial.results(example)
            prefix = f"{task}: " if task else ""
            rewards |= {prefix + name: described(result) for name, result in results.items()}
            warnings += [prefix + text for text in faults(results, example.place)]
            warnings += [prefix + text for text in trial.unused_columns(example)]
    first = examples[TRAIN][0]
    only = next(iter(tried.values())) if len(tried) == 1 else None
    report: dict[str, Any] = {
        "rows": {split: len(rows) for split, rows in examples.items()},
        "columns": list(first.row),
        "answer": only.answer if only else None,
        "steps": resolved.length(len(examples[TRAIN]))[0],
        "rewards": rewards,
        "warnings": warnings,
    }
    if only and only.answer is not None:
        report["answer_text"] = only.right_text()
    if imitates(resolved):
        report["taught"] = _replies_as_written(first)
    if resolved.listen:
        report["remote_workers"] = describe_verification(resolved)
    if has_model:
        report |= _model_report(resolved, examples, trial, warnings)
    return report


def _first_judged(recipe: LanguageRecipe, examples: Examples) -> dict[str, Example]:
    """Return each task's first row. In supervised learning, rewards see only held-out rows."""
    splits = [split for split in examples if split != TRAIN] if imitates(recipe) else [TRAIN]
    tasks = len(tasks_of(recipe))
    firsts: dict[str, Example] = {}
    for split in splits:
        for example in examples[split]:
            firsts.setdefault(example.task, example)
            if len(firsts) == tasks:
                return firsts
    return firsts


def _replies_as_written(example: Example) -> list[str]:
    """Return the replies that a transcript teaches, as far as they are known without a chat template."""
    texts = []
    for place in example.learned_places():
        reply = as_messages(example.prompt)[place]
        calls = calls_text(call["function"] for call in reply.get("tool_calls", ()))
        texts.append(
            "\n".join(filter(None, [reply.get("reasoning_content"), reply["content"], calls]))
        )
    return texts


def _lesson_report(renderer: "Renderer", example: Example, warnings: list[str]) -> dict[str, Any]:
    """Spell the very tokens that training would use: those of each reply that is learned."""
    from treadle.lm.chat.demonstrations import demonstrate

    episode = demonstrate(renderer, example, 0)
    if episode.failure and episode.failure.reason == "bad_prompt":
        raise UserError(f"{example.place}: {episode.failure.detail}.")
    if episode.failure:
        warnings.append(f"{example.place} would be skipped: {episode.failure.detail}.")
        return {}
    warnings += episode.notices
    return {"taught": [renderer.decode(call.tokens) for call in episode.calls]}


def _model_report(
    recipe: LanguageRecipe, examples: Examples, trial: Trial, warnings: list[str]
) -> dict[str, Any]:
    from treadle.domains.language.methods import describe_method
    from treadle.domains.language.multi_policy import MultiPolicyPlan, plan_models  # slow
    from treadle.lm.engine.server.process import find_program
    from treadle.lm.rollout.sampler import TEXT_FORMAT_NOTICE

    policy, first, chat = (
        plan_models(recipe, examples, warnings.append),
        examples[TRAIN][0],
        trial.first_chat,
    )
    report: dict[str, Any] = {"method": describe_method(recipe)}
    if any(roles := {role: recipe.policy_of(role) for role in trial.roles}) or recipe.policies:
        report["roles"] = roles
    for role in sorted(recipe.roles.keys() - roles.keys()) if roles else ():
        warnings.append(
            f"[roles] names {role}, which this trial did not meet.{did_you_mean(role, roles)}"
        )
    if isinstance(team := policy, MultiPolicyPlan):
        report["team"] = list(map(team.describe_member, team.members))
        for role in (role for role, name in roles.items() if name not in team.members):
            raise UserError(
                f"No policy plays the role '{role}'. Name one under [roles], or set model."
            )
        for name in team.certain if roles else ():
            if name not in roles.values() and team.settings[name].is_trained:
                warnings.append(
                    f"No role had the policy {name} in this trial. The roles were: {', '.join(roles)}."
                )
        asked = recipe.policy_of(chat.role) if chat else ""
        is_local = asked in team.members and not team.settings[asked].base_url
        policy, chat = (
            (team.policies[asked], chat) if is_local else (next(iter(team.policies.values())), None)
        )
    assert not isinstance(policy, MultiPolicyPlan)
    try:
        if chat := policy.chat_of(TRAIN, first) if first.prompt else chat:
            report["prompt"] = policy.renderer.render(chat).text
            warnings += (
                [TEXT_FORMAT_NOTICE]
                if chat.tools and not policy.renderer.tool_format.is_native
                else []
            )
    except (BadRequest, ContextFull) as error:
        raise UserError(f"{first.place}: the prompt {error}.") from None
    if imitates(recipe):
        report |= _lesson_report(policy.renderer, first, warnings)
    if lengths := policy.prompt_lengths.get(TRAIN):
        report["prompt_tokens"] = {"median": median(lengths), "max": max(lengths)}
    if policy.launch:
        report["server"] = {
            "program": find_program(policy.engine),
            "memory_share": policy.launch.memory_share,
        }
    memory = {"least_bytes": policy.memory.least, "free_bytes": policy.memory.free}
    return report | {"hardware": str(policy.hardware), "memory": memory}


def read_rows(resolved: LanguageRecipe) -> tuple[list[Row], list[str]]:
    """Return the training rows as they were read, and warnings about them."""
    rows = load_rows(resolved.data, resolved.part(DataSettings))
    warnings = list(rows.notices)
    if not (resolved.task or resolved.command or imitates(resolved)):
        try:
            for _ in to_examples(rows, resolved.part(DataSettings)):
                pass  # each row is checked as it is read
        except UserError as error:
            warnings.append(f"only a task could train on these rows. {error}")
    return [row for _, row in rows], warnings
