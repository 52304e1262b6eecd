"""Registers the model `treadle/ROLE` and the sandbox `treadle` with Inspect."""

import uuid
from dataclasses import dataclass
from typing import Any

import openai.resources.chat  # noqa: F401  (each episode would import it anew)
from inspect_ai.hooks import Hooks, hooks
from inspect_ai.model import modelapi
from inspect_ai.model._providers.openai_compatible import OpenAICompatibleAPI
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentSpec,
    sandboxenv,
)
from relayed_sandbox import Relay

SANDBOX = SandboxEnvironmentSpec("treadle")
SELF_GRADING = (
    "The task's scorer asks the model in training to grade itself. Name another model: "
    "--set task_options.model_roles.grader=openai/MODEL"
)
CHARACTERS_PER_TOKEN = 3


@dataclass
class _Episode:
    """The one episode that this process plays."""

    relay: Relay | None = None
    # Until an episode starts, the model is never called.
    base_url: str = "none:"
    api_key: str = "none"
    is_scoring: bool = False
    grades_itself: bool = False


episode = _Episode()


def start_episode(relay: Relay, base_url: str, api_key: str) -> None:
    """Say where this process's model calls and commands go."""
    episode.relay = relay
    episode.base_url = base_url
    episode.api_key = api_key
    episode.is_scoring = False


@hooks(name="treadle", description="Notes when the scoring begins.")
class _ScoringHook(Hooks):
    async def on_sample_scoring(self, data: Any) -> None:
        """Note that the policy's work is over."""
        episode.is_scoring = True


@modelapi(name="treadle")
class GatewayModel(OpenAICompatibleAPI):
    """The episode's model. Each name but `policy` is a role."""

    def __init__(self, model_name: str, config: Any, **_: Any) -> None:
        super().__init__(
            model_name,
            base_url=episode.base_url,
            api_key=episode.api_key,
            config=config,
            service="treadle",
            stream=False,
            strict_tools=False,
        )

    def service_model_name(self) -> str:
        """Return the name by which the gateway knows the role."""
        return "treadle" if self.model_name == "policy" else f"treadle/{self.model_name}"

    async def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model, but not for a scorer: the call would be trained on its own verdict."""
        if episode.is_scoring:
            episode.grades_itself = True
            raise RuntimeError(SELF_GRADING)
        return await super().generate(*args, **kwargs)

    async def count_text_tokens(self, text: str) -> int:
        """Estimate a text's tokens, since Inspect would download a tokenizer for that."""
        return len(text) // CHARACTERS_PER_TOKEN + 1


@sandboxenv(name="treadle")
class RelayedSandbox(SandboxEnvironment):
    """Runs commands, and reads and writes files, in Treadle's sandbox."""

    def __init__(self) -> None:
        super().__init__()
        assert episode.relay is not None
        self._relay = episode.relay
        self._name = uuid.uuid4().hex

    @classmethod
    async def sample_init(cls, *args: Any, **kwargs: Any) -> dict[str, SandboxEnvironment]:
        """Give a sample its sandbox."""
        return {"default": cls()}

    @classmethod
    async def sample_cleanup(cls, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since Treadle removes the sandbox when the episode ends."""

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Run a program, as the sandbox's one user."""
        stdin = input.decode(errors="replace") if isinstance(input, bytes) else input or ""
        outcome = await self._relay.run(
            self._name, cmd, stdin=stdin, workdir=cwd or ".", variables=env, seconds=timeout
        )
        # Inspect shows the model these two errors of a tool, and goes on.
        if outcome["limit"] == "time":
            raise TimeoutError("The command was stopped at the time limit.")
        if outcome["limit"] == "output":
            raise OutputLimitExceededError("16 MiB", truncated_output=outcome["stdout"][:1000])
        exit_code = outcome["exit_code"]
        return ExecResult(exit_code == 0, exit_code, outcome["stdout"], outcome["stderr"])

    async def write_file(self, file: str, contents: str | bytes) -> None:
        """Write a file."""
        content = contents.encode() if isinstance(contents, str) else contents
        await self._relay.write(self._name, file, content)

    async def read_file(self, file: str, text: bool = True) -> str | bytes:
        """Read a file."""
        content = await self._relay.read(self._name, file)
        return content.decode() if text else content
