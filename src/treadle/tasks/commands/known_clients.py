"""What well-known agents need, beyond the gateway's address, to train with nothing else set."""

import json
from pathlib import Path
from typing import Any

import tomli_w

from treadle.tasks.episode import Episode

# A reply can wait behind many others. A client that gives up and asks again loses its place.
PATIENCE_MS = 24 * 60 * 60 * 1000
CLAUDE_MODEL_ALIASES = ("HAIKU", "SONNET", "OPUS", "FABLE")
# These keep clients from sending telemetry and traces, and from downloading anything.
OFFLINE_VARIABLES = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}
SKIP_GIT_CHECK = "--skip-git-repo-check"


def client_variables(home: Path, episode: Episode) -> dict[str, str]:
    """Return the clients' variables. `home` is where the command finds `write_settings`' files."""
    aliases = {f"ANTHROPIC_DEFAULT_{alias}_MODEL": episode.model for alias in CLAUDE_MODEL_ALIASES}
    return {
        **OFFLINE_VARIABLES,
        **aliases,
        "CODEX_HOME": str(home / ".codex"),
        # The user's own folder could hold a login, another address, hooks and memories.
        "CLAUDE_CONFIG_DIR": str(home / ".claude"),
        # That header is a line of the system prompt which can differ between calls.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        # The gateway has no tool search, so all tools must be in the prompt from the start.
        "ENABLE_TOOL_SEARCH": "false",
        "API_TIMEOUT_MS": str(PATIENCE_MS),
        # With a shared cache, the episodes on one row would all get the first one's replies.
        "DSPY_CACHEDIR": str(home / ".dspy_cache"),
        # CrewAI and others read this, and not OPENAI_MODEL.
        "OPENAI_MODEL_NAME": episode.model,
    }


def write_settings(home: Path, episode: Episode, *, is_sandboxed: bool) -> None:
    """Write the settings of Codex CLI and of Claude Code into a new home folder.

    Nobody is there to approve what they do. In the sandbox they may therefore do everything.
    Outside it, they keep their own restrictions.
    """
    codex = _codex_settings(episode)
    claude: dict[str, Any] = {}
    if is_sandboxed:
        codex |= {"sandbox_mode": "danger-full-access", "approval_policy": "never"}
        claude |= {"permissions": {"defaultMode": "bypassPermissions"}}
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(tomli_w.dumps(codex))
    (home / ".claude").mkdir()
    (home / ".claude/settings.json").write_text(json.dumps(claude))


def with_needed_flags(words: list[str]) -> list[str]:
    """Return a command line that can start in an episode's folder.

    `codex exec` refuses a folder that is no git repository, and has no setting for that.
    """
    is_codex_exec = Path(words[0]).name == "codex" and "exec" in words
    if not is_codex_exec or SKIP_GIT_CHECK in words:
        return words
    after_exec = words.index("exec") + 1
    return [*words[:after_exec], SKIP_GIT_CHECK, *words[after_exec:]]


def _codex_settings(episode: Episode) -> dict[str, Any]:
    """Return settings that lead Codex CLI to the gateway.

    It does not read OPENAI_BASE_URL, and would otherwise call its provider on the user's login.
    """
    gateway = {
        "name": "Treadle",
        "base_url": episode.base_url,
        "env_key": "OPENAI_API_KEY",
        "wire_api": "responses",
        "stream_idle_timeout_ms": PATIENCE_MS,
    }
    return {
        "model": episode.model,
        "model_provider": "treadle",
        "model_providers": {"treadle": gateway},
        # These need its provider or a person, or make the prompt much longer.
        "web_search": "disabled",
        "agents": {"enabled": False},
        "features": {"goals": False},
        "tools": {"experimental_request_user_input": {"enabled": False}},
        "analytics": {"enabled": False},
        "check_for_update_on_startup": False,
    }
