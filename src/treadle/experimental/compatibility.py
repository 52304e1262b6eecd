"""The rows that experimental methods add to the table in `config/compatibility.py`."""

from treadle.config import compatibility, features
from treadle.config.compatibility import Conflict, Scope
from treadle.config.features import Feature, given, method, setting, without
from treadle.config.recipe import LanguageRecipe
from treadle.experimental.settings import SwarmSettings
from treadle.remote.settings import host_and_port
from treadle.remote.tokens import read_token
from treadle.runtime.security.tokens import server_token


def _lacks_room_for_foreign_replies(recipe: LanguageRecipe) -> bool:
    return bool(recipe.policies) or recipe.group_size < 2 or recipe.prompts_per_step < 2


SWARM = setting("peers", "share_at")
DURATION_CAP = Feature("`credit.duration_cap`", lambda recipe: recipe.credit.duration_cap)
NO_ROOM_FOR_FOREIGN_REPLIES = Feature(
    "`policies`, `group_size` 1 or `prompts_per_step` 1", _lacks_room_for_foreign_replies
)

CONFLICTS: dict[Scope, list[Conflict]] = {
    Scope.LANGUAGE: [
        Conflict(
            DURATION_CAP,
            features.DETERMINISTIC,
            "credit.duration_cap lets time decide the gradient, so it cannot be deterministic. "
            "Keep one.",
        ),
        Conflict(
            method("spec_rl"),
            features.POLICIES,
            "spec_rl keeps one policy's answers as drafts, so it does not go with several. "
            "Remove it.",
        ),
        Conflict(features.DETERMINISTIC, SWARM, compatibility.TIMING_DECIDES),
        Conflict(features.SFT, SWARM, compatibility.SFT_SAMPLES_NOTHING),
        Conflict(
            SWARM,
            without(features.SINGLE_REPLIES),
            "A swarm's replies are scored again here, and a task's episodes cannot be. "
            "Use --reward.",
        ),
        Conflict(
            SWARM,
            NO_ROOM_FOR_FOREIGN_REPLIES,
            "A swarm needs one policy, and 2 or more as group_size and prompts_per_step.",
        ),
        Conflict(
            features.public_address("share_at"),
            without(features.TLS_OR_TRUST),
            "share_at: other machines can reach {recipe.share_at}, " + compatibility.NEEDS_TLS,
        ),
    ],
    Scope.LEARNER: [
        Conflict(
            setting("critic_attention"), without(features.CRITIC), compatibility.NEEDS_A_CRITIC
        ),
        Conflict(
            method("cross_policy"),
            features.DETERMINISTIC,
            "cross_policy needs older weights, which no checkpoint keeps, "
            "so it cannot be deterministic.",
        ),
        Conflict(
            method("spec_rl"),
            setting("select"),
            "spec_rl repeats a row's random draws, and select returns to rows by how they went, "
            "which would bias them.",
        ),
        Conflict(
            method("spec_rl"),
            features.SERVER,
            "spec_rl needs --engine builtin, which alone checks drafts.",
        ),
    ],
    Scope.SERVING: [
        Conflict(features.LEARN, given(*SwarmSettings.model_fields), compatibility.NOT_FOR_TRAFFIC)
    ],
    Scope.CONTROL: [
        Conflict(
            features.control_algorithm("mrq"), setting("privileged"), compatibility.ACTOR_SEES_ALL
        )
    ],
}


def check_swarm(recipe: LanguageRecipe) -> None:
    """Refuse a swarm whose peers' addresses or whose token will not do."""
    if not SWARM.is_in(recipe):
        return
    # This imports an HTTP client, which is slow.
    from treadle.remote.connection import checked_url

    for url in recipe.peers:
        checked_url(url, "peers", plain_http=recipe.plain_http)
    read_token()
    if recipe.share_at:
        host, _ = host_and_port(recipe.share_at)
        server_token(host)
