"""The variables that a command gets: a harmless few, those that the recipe names, and the gateway's."""

import os
from collections.abc import Sequence
from pathlib import Path

import tomli_w

from treadle.errors import UserError
from treadle.tasks.episode import Episode
from treadle.tasks.processes.child import USERS_PATH

HARMLESS = ("LANG", "LC_ALL", "LC_CTYPE", "TZ", "OMP_NUM_THREADS")
# Without the sandbox, programs can find the user's own folders and version managers.
HARMLESS_OUTSIDE = ("HOME", "USER", "LOGNAME", "TMPDIR", "PYENV_ROOT", "PYENV_VERSION")
OF_THE_GATEWAY = (
    *("OPENAI_BASE_URL", "OPENAI_API_BASE", "OPENAI_API_KEY", "OPENAI_MODEL"),
    *(
        "ANTHROPIC_BASE_URL",
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_AUTH_TOKEN",
        "ANTHROPIC_MODEL",
        "CODEX_HOME",
    ),
)


def basic_variables(*, is_sandboxed: bool) -> dict[str, str]:
    names = HARMLESS if is_sandboxed else (*HARMLESS, *HARMLESS_OUTSIDE)
    variables = {"LANG": "C.UTF-8", "PATH": os.environ.get("PATH", os.defpath)}
    variables |= {name: os.environ[name] for name in names if name in os.environ}
    # The command runs in another folder, and with another home.
    import_path = filter(None, os.environ.get(USERS_PATH, "").split(os.pathsep))
    variables["PYTHONPATH"] = os.pathsep.join(str(Path(entry).absolute()) for entry in import_path)
    variables["PYTHONUSERBASE"] = os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local"))
    return variables


def named_variables(names: Sequence[str]) -> dict[str, str]:
    for name in names:
        if name in OF_THE_GATEWAY:
            raise UserError(
                f"command_env: {name} leads the command to the gateway. Pass yours under another name."
            )
        if name not in os.environ:
            raise UserError(
                f"command_env: there is no variable {name} on this machine. Export it, or remove it."
            )
    return {name: os.environ[name] for name in names}


def gateway_variables(episode: Episode, named: dict[str, str]) -> dict[str, str]:
    """A proxy among the `named` variables must not get the gateway's calls."""
    direct = ",".join(filter(None, (named.get("no_proxy") or named.get("NO_PROXY"), "127.0.0.1")))
    return {
        "OPENAI_BASE_URL": episode.base_url,
        "OPENAI_API_BASE": episode.base_url,
        "OPENAI_API_KEY": episode.api_key,
        "OPENAI_MODEL": episode.model,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or LiteLLM keeps trying to download its list of prices
        "ANTHROPIC_BASE_URL": episode.base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": episode.api_key,
        "ANTHROPIC_MODEL": episode.model,
        "no_proxy": direct,
        "NO_PROXY": direct,
    }


def write_codex_settings(folder: Path, episode: Episode) -> None:
    """Codex CLI reads no OPENAI_BASE_URL. Without this, it would call its own provider on the user's login."""
    gateway = {
        "name": "Treadle",
        "base_url": episode.base_url,
        "env_key": "OPENAI_API_KEY",
        "wire_api": "responses",
    }
    settings = {
        "model": episode.model,
        "model_provider": "treadle",
        "model_providers": {"treadle": gateway},
        # The gateway serves only plain function tools.
        "web_search": "disabled",
        "agents": {"enabled": False},
        "features": {"goals": False},
        "tools": {"experimental_request_user_input": {"enabled": False}},
        "analytics": {"enabled": False},
    }
    folder.mkdir()
    (folder / "config.toml").write_text(tomli_w.dumps(settings))
