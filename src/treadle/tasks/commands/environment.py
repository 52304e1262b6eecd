"""A command's variables: a harmless few, those that the recipe names, and the gateway's."""

import os
from collections.abc import Sequence
from pathlib import Path

from treadle.errors import UserError
from treadle.tasks.episode import Episode
from treadle.tasks.source_code import USER_PYTHONPATH

HARMLESS_VARIABLES = ("LANG", "LC_ALL", "LC_CTYPE", "TZ", "OMP_NUM_THREADS")
# Without the sandbox, these let programs find the user's folders and version managers.
UNSANDBOXED_VARIABLES = ("HOME", "USER", "LOGNAME", "TMPDIR", "PYENV_ROOT", "PYENV_VERSION")
GATEWAY_VARIABLES = (
    "OPENAI_BASE_URL",
    "OPENAI_API_BASE",
    "OPENAI_API_KEY",
    "OPENAI_MODEL",
    "ANTHROPIC_BASE_URL",
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "ANTHROPIC_MODEL",
    "CODEX_HOME",
)


def basic_variables(*, is_sandboxed: bool) -> dict[str, str]:
    """Return the variables that every command gets without asking."""
    names = list(HARMLESS_VARIABLES)
    if not is_sandboxed:
        names += UNSANDBOXED_VARIABLES
    variables = {"LANG": "C.UTF-8", "PATH": os.environ.get("PATH", os.defpath)}
    variables |= {name: os.environ[name] for name in names if name in os.environ}

    # The command runs in another folder and with another home, so Python needs these spelled out.
    entries = os.environ.get(USER_PYTHONPATH, "").split(os.pathsep)
    absolute_entries = [str(Path(entry).absolute()) for entry in entries if entry]
    variables["PYTHONPATH"] = os.pathsep.join(absolute_entries)
    variables["PYTHONUSERBASE"] = os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local"))
    return variables


def named_variables(names: Sequence[str]) -> dict[str, str]:
    """Return the variables that `command_env` names, or refuse those that cannot be passed."""
    for name in names:
        if name in GATEWAY_VARIABLES:
            raise UserError(
                f"command_env: {name} leads the command to the gateway. "
                "Pass yours under another name."
            )
        if name not in os.environ:
            raise UserError(
                f"command_env: there is no variable {name} on this machine. "
                "Export it, or remove it."
            )
    return {name: os.environ[name] for name in names}


def gateway_variables(episode: Episode, named: dict[str, str]) -> dict[str, str]:
    """Return the variables that lead the usual clients to this episode's address."""
    # A proxy among the `named` variables must not get the gateway's calls.
    direct_hosts = "127.0.0.1"
    named_direct_hosts = named.get("no_proxy") or named.get("NO_PROXY")
    if named_direct_hosts:
        direct_hosts = f"{named_direct_hosts},{direct_hosts}"
    return {
        "OPENAI_BASE_URL": episode.base_url,
        "OPENAI_API_BASE": episode.base_url,
        "OPENAI_API_KEY": episode.api_key,
        "OPENAI_MODEL": episode.model,
        "ANTHROPIC_BASE_URL": episode.base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": episode.api_key,
        "ANTHROPIC_MODEL": episode.model,
        "no_proxy": direct_hosts,
        "NO_PROXY": direct_hosts,
    }
