"""Checks what a run needs that other machines connect to: its certificate, token and model."""

from treadle.config.compatibility import OR_TRUST, VERIFIED_BECAUSE
from treadle.config.recipe import LanguageRecipe
from treadle.domains.language.model_names import model_files, model_name
from treadle.errors import UserError
from treadle.remote.settings import host_and_port
from treadle.remote.tokens import read_token
from treadle.runtime.extensions import extensions
from treadle.runtime.security.tokens import server_token
from treadle.runtime.settings import user_path


def check_network(recipe: LanguageRecipe) -> None:
    """Refuse a missing certificate, a missing or weak token, or a model that cannot be verified."""
    for key in ("tls_cert", "tls_key"):
        name = getattr(recipe, key)
        if name and not user_path(name).is_file():
            raise UserError(f"{key}: there is no file {name}.")
    for check in extensions("network_check").values():
        check(recipe)
    if recipe.listen:
        host, _ = host_and_port(recipe.listen)
        read_token()
        server_token(host)
    if recipe.verifies and recipe.model:
        _refuse_unverifiable_model(recipe)


def _refuse_unverifiable_model(recipe: LanguageRecipe) -> None:
    # This imports torch, which is slow.
    from treadle.lm.model.routing import has_experts

    if not has_experts(model_files(model_name(recipe.model)).skeleton()):
        return
    message = (
        "Verification cannot tell a cheat from rounding in a mixture of experts, whose routers "
        f"rounding can flip. Use a dense model, {OR_TRUST}"
    )
    if not recipe.verify:
        message = VERIFIED_BECAUSE.format(recipe=recipe) + message
    raise UserError(message)


def describe_verification(recipe: LanguageRecipe) -> str:
    """Say whether a listening run verifies its workers, and why."""
    if recipe.verify:
        return "verified"
    if recipe.verifies:
        return (
            f"verified, since other machines can reach {recipe.listen} "
            "(--no-verify says that you trust them all)"
        )
    if recipe.verify is None:
        return (
            f"not verified, since only this machine can reach {recipe.listen} "
            "(behind a tunnel, add --verify)"
        )
    return "trusted and not verified, as --no-verify says"
