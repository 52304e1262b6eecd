"""The part of `treadle check` that needs the model's files: a rendered prompt, and the memory."""

from collections.abc import Mapping
from statistics import median

from treadle.config.recipe import LanguageRecipe
from treadle.domains.domain_type import Report
from treadle.domains.language.build import ModelPlan, ProcessPlan
from treadle.domains.language.inputs import Examples
from treadle.domains.language.methods import describe_method
from treadle.domains.language.multi_policy import MultiPolicyPlan, plan_models
from treadle.domains.language.prompt_lengths import longest_chat
from treadle.domains.language.time_estimate import time_report
from treadle.domains.language.trials import CodeTrial
from treadle.errors import BadRequest, ContextFull, UserError, did_you_mean
from treadle.lm.chat.demonstrations import demonstrate
from treadle.lm.chat.rendering import Renderer
from treadle.lm.engine.server.process import find_program
from treadle.lm.memory.plan import MemoryPlan
from treadle.lm.model.hardware import Hardware
from treadle.lm.rollout.sampler import TEXT_FORMAT_NOTICE
from treadle.runtime.groups import TRAIN
from treadle.runtime.system.machine import ProcessRole
from treadle.tasks.chat import ChatRequest
from treadle.tasks.data.examples import Example


def model_report(
    recipe: LanguageRecipe, examples: Examples, trial: CodeTrial, warnings: list[str]
) -> Report:
    """Plan the run as one process or one rank would hold it, without reading any weights."""
    plan = plan_models(recipe, examples, warnings.append)
    report: Report = {"method": describe_method(recipe)}
    # The policy of each role that the task used in the trial. A task without roles uses "".
    roles = {role: recipe.policy_of(role) for role in trial.roles}
    if any(roles) or recipe.policies:
        report["roles"] = roles
    if roles:
        for role in sorted(recipe.roles.keys() - roles.keys()):
            hint = did_you_mean(role, roles)
            warnings.append(f"[roles] names {role}, which this trial did not meet.{hint}")

    chat = trial.first_chat
    if isinstance(plan, MultiPolicyPlan):
        report["team"] = [plan.describe_policy(name) for name in plan.policies]
        _check_roles(plan, roles, warnings)
        processes = plan.plan_processes(_role_of(recipe), warnings.append, may_imagine=True)
        # The report shows the policy that the task called first, unless a provider runs that.
        name = recipe.policy_of(chat.role) if chat else ""
        if name not in plan.policies or plan.settings[name].base_url:
            name = next(iter(plan.model_plans))
            chat = None
        process = processes[name]
        plan = plan.model_plans[name]
    else:
        hardware = Hardware.choose(plan.model_settings, plan.files.config, may_imagine=True)
        process = plan.plan_process(_role_of(recipe), warnings.append, hardware)

    report |= _prompt_report(plan, examples[TRAIN][0], chat, warnings)
    report |= _machine_report(plan, process)
    # How several policies share the work is known only once the task runs.
    if not (recipe.policies or process.hardware.is_imagined):
        report |= time_report(recipe, plan, process.hardware, examples, chat)
    return report


def _role_of(recipe: LanguageRecipe) -> ProcessRole:
    if recipe.ranks > 1:
        return ProcessRole(
            samples=False, ranks=recipe.ranks, tensor_parallel=recipe.tensor_parallel
        )
    versions = recipe.versions_in_use
    return ProcessRole(shares_weights=versions == 1 and not recipe.policies, versions=versions)


def _check_roles(plan: MultiPolicyPlan, roles: Mapping[str, str], warnings: list[str]) -> None:
    for role, name in roles.items():
        if name not in plan.policies:
            raise UserError(
                f"No policy plays the role '{role}'. Name one under [roles], or set model."
            )
    if not roles:
        return
    for name in plan.needed:
        if name not in roles.values() and plan.settings[name].is_trained:
            warnings.append(
                f"No role had the policy {name} in this trial. The roles were: {', '.join(roles)}."
            )


def _prompt_report(
    plan: ModelPlan, first: Example, task_chat: ChatRequest | None, warnings: list[str]
) -> Report:
    """Render the first row's prompt, or else the first one that its task wrote."""
    report: Report = {}
    renderer = plan.renderer
    try:
        chat = task_chat
        if first.prompt:
            chat = longest_chat(renderer, first, is_transcript=plan.imitates)
        if chat:
            report["prompt"] = renderer.render(chat).text
    except (BadRequest, ContextFull) as error:
        raise UserError(f"{first.place}: the prompt {error}.") from None
    if chat and chat.tools and not renderer.tool_format.is_native:
        warnings.append(TEXT_FORMAT_NOTICE)

    if plan.imitates:
        report |= _transcript_report(renderer, first, warnings)
    lengths = plan.prompt_lengths.get(TRAIN)
    if lengths:
        report["prompt_tokens"] = {"median": median(lengths), "max": max(lengths)}
    return report


def _transcript_report(renderer: Renderer, example: Example, warnings: list[str]) -> Report:
    """Decode the very tokens that training would use, for each reply that is learned."""
    episode = demonstrate(renderer, example, 0)
    if episode.failure and episode.failure.reason == "bad_prompt":
        raise UserError(f"{example.place}: {episode.failure.detail}.")
    if episode.failure:
        warnings.append(f"{example.place} would be skipped: {episode.failure.detail}.")
        return {}
    warnings += episode.notices
    return {"taught": [renderer.decode(call.tokens) for call in episode.calls]}


def _machine_report(plan: ModelPlan, process: ProcessPlan) -> Report:
    report: Report = {}
    if process.server:
        report["server"] = {
            "program": find_program(plan.engine_settings),
            "memory_share": process.server.memory_share,
        }
    report["hardware"] = str(process.hardware)
    memory = process.memory
    report["memory"] = {
        "least_bytes": memory.least,
        "free_bytes": memory.free,
        "bits": plan.files.bits,
        "ranks": process.role.ranks,
        "checkpoint_bytes": memory.needs.checkpoint_bytes,
        "model_bytes": memory.needs.export_bytes,
    }
    if process.hardware.device.type != "cpu":
        report["memory"]["gpu"] = _gpu_report(plan, memory)
    return report


def _gpu_report(plan: ModelPlan, memory: MemoryPlan) -> Report:
    """Return what the run picks to fit its GPU."""
    learner = plan.learner_settings
    pack_tokens = (learner.pack_tokens if learner else None) or memory.pack_tokens
    cache_tokens = None
    if memory.needs.role.samples and not memory.needs.has_server:
        cache_tokens = memory.engine_limits(plan.engine_settings.cache_tokens).cache_tokens
    return {
        "longest_episode": memory.needs.longest,
        "cache_tokens": cache_tokens,
        "pack_tokens": pack_tokens,
        "recomputes": max(pack_tokens, memory.needs.longest) > memory.activation_tokens,
        "optimiser_state": "host" if memory.moments_on_host else "device",
        "host_bytes": memory.host_bytes,
    }
