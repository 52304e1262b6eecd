"""What a run that reaches across the internet cannot have."""

from treadle.config.recipe import LanguageRecipe
from treadle.domains.language.inputs import imitates, model_files, model_name, tasks_of
from treadle.domains.language.policies import policies_of
from treadle.errors import UserError
from treadle.remote.settings import RemoteSettings, host_and_port
from treadle.remote.tokens import read_token
from treadle.runtime.settings import LOOPBACK, user_path
from treadle.runtime.tokens import server_token


def check_wide(recipe: LanguageRecipe) -> None:
    if (period := recipe.publish_every) > recipe.staleness + 1:
        raise UserError(f"With publish_every {period}, staleness must be at least {period - 1}.")
    if period > 1 and not (recipe.listen or recipe.worker_range[1]):
        raise UserError(
            "publish_every applies to a run with workers. Add --listen or --workers, or remove it."
        )
    if not recipe.listen and (recipe.verify or recipe.remote != RemoteSettings()):
        raise UserError(
            f"{'verify' if recipe.verify else '[remote]'} is for remote workers. Add --listen HOST:PORT."
        )
    for key in ("listen", "peers", "share_at", "publish_every"):
        if getattr(recipe, key) != LanguageRecipe.model_fields[key].default:
            if recipe.deterministic:
                raise UserError(
                    f"With {key}, timing decides what is trained on, so the run cannot be deterministic."
                )
            if imitates(recipe):
                raise UserError(f"{key} does not apply to sft, which samples nothing. Remove it.")
    if recipe.listen:
        _check_listening(recipe)
    if recipe.peers or recipe.share_at:
        _check_swarm(recipe)
    for key, address in (("listen", recipe.listen), ("share_at", recipe.share_at)):
        if address and not (
            recipe.tls_cert or recipe.plain_http or host_and_port(address)[0] in LOOPBACK
        ):
            raise UserError(
                f"{key}: other machines can reach {address}, so it needs TLS. Give --tls-cert and --tls-key, "
                "or on a network that you trust --plain-http."
            )
    for key, name in (("tls_cert", recipe.tls_cert), ("tls_key", recipe.tls_key)):
        if name and not (recipe.tls_cert and user_path(name).is_file()):
            raise UserError(
                f"{key}: there is no file {name}." if recipe.tls_cert else "tls_key needs tls_cert."
            )
    if recipe.listen or recipe.peers or recipe.share_at:
        read_token()
    for address in filter(None, (recipe.listen, recipe.share_at)):
        server_token(host_and_port(address)[0])
    refuse_unverifiable_model(recipe)


def _check_listening(recipe: LanguageRecipe) -> None:
    tasks = tasks_of(recipe).values()
    if any(task.command for task in tasks):
        raise UserError("A remote worker runs no command on the run's word. Start it from a task.")
    if any(callable(task.task) or callable(task.task_options.get("env")) for task in tasks):
        raise UserError(
            "A remote worker runs a task only from its own copy of a file. Write --task FILE.py:FUNCTION."
        )
    if any(member.settings.base_url for member in policies_of(recipe).values()):
        raise UserError(
            "A remote worker calls no base_url on the run's word. Call that provider from the task."
        )
    if "scope_rl" in recipe.sampling:
        raise UserError(
            "scope_rl needs rewards between its questions, and remote workers have none. Remove it."
        )
    if recipe.verifies and any(task.task for task in tasks):
        raise cannot_verify(
            recipe, "needs rewards computed again, and a task's cannot be", "Use --reward"
        )
    if recipe.verifies and (recipe.eval.top_k or recipe.eval.top_p < 1):
        raise cannot_verify(
            recipe,
            "cannot check eval.top_k and eval.top_p, whose edge rounding moves",
            "Remove them",
        )


def cannot_verify(recipe: LanguageRecipe, problem: str, remedy: str) -> UserError:
    """The run never goes on unverified of its own accord."""
    reason = (
        ""
        if recipe.verify
        else f"Other machines can reach {recipe.listen}, so workers are verified. "
    )
    return UserError(
        f"{reason}Verification {problem}. {remedy}, or if you trust every worker, pass --no-verify."
    )


def refuse_unverifiable_model(recipe: LanguageRecipe) -> None:
    """It reads the model's configuration, and no weights."""
    if not (recipe.verifies and recipe.model):
        return
    from treadle.lm.model.routing import has_experts  # slow

    if has_experts(model_files(model_name(recipe.model)).skeleton()):
        problem = "cannot tell a cheat from rounding in a mixture of experts, whose routers rounding can flip"
        raise cannot_verify(recipe, problem, "Use a dense model")


def describe_verification(recipe: LanguageRecipe) -> str:
    """Say whether a listening run verifies its workers, and why."""
    if recipe.verify:
        return "verified"
    if recipe.verifies:
        return f"verified, since other machines can reach {recipe.listen} (--no-verify says that you trust them all)"
    if recipe.verify is None:
        return f"not verified, since only this machine can reach {recipe.listen} (behind a tunnel, add --verify)"
    return "trusted and not verified, as --no-verify says"


def _check_swarm(recipe: LanguageRecipe) -> None:
    from treadle.remote.link import checked_url  # slow

    if all(task.task or task.command for task in tasks_of(recipe).values()):
        raise UserError(
            "A swarm's replies are scored again here, and a task's episodes cannot be. Use --reward."
        )
    if recipe.policies or recipe.group_size < 2 or recipe.prompts_per_step < 2:
        raise UserError(
            "A swarm needs one policy, and 2 or more as group_size and prompts_per_step."
        )
    for url in recipe.peers:
        checked_url(url, "peers", plain_http=recipe.plain_http)
