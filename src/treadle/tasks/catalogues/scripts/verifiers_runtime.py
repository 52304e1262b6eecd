"""Makes verifiers run its agents' commands in Treadle's sandbox, and their loop in this process.

verifiers has no table of runtimes that could be added to, so this replaces one private function.
Its `null` and `bash` harnesses are programs that call the model from inside the runtime, and the
sandbox has no network. So `_launch` takes their place.
"""

import hashlib
import json
import sys
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import httpx
from relayed_sandbox import Relay
from verifiers.v1 import runtimes
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.bash.harness import BASH_SYSTEM_PROMPT, BashHarness
from verifiers.v1.harnesses.null.harness import NullHarness
from verifiers.v1.harnesses.utils.compaction import bound_tool_message
from verifiers.v1.harnesses.utils.core import BASH_TOOL
from verifiers.v1.harnesses.utils.mcp import call_mcp, connect_mcp
from verifiers.v1.runtimes.subprocess import (
    SubprocessConfig,
    SubprocessRuntime,
    SubprocessRuntimeInfo,
)

Message = dict[str, Any]


class SandboxConfig(SubprocessConfig):
    """An agent's runtime. Like a subprocess, it has no image and shares no tunnel."""


class SandboxRuntime(runtimes.Runtime):
    """One sandbox, in which an agent and the task's rewards run their commands."""

    def __init__(self, relay: Relay, config: SandboxConfig, name: str | None = None) -> None:
        super().__init__(name)
        self.config = config
        self.info = SubprocessRuntimeInfo(id=self.name)
        self._relay = relay

    async def start(self) -> None:
        """Do nothing, since Treadle makes the sandbox for the first command."""

    async def run(self, argv: list[str], env: dict[str, str]) -> runtimes.ProgramResult:
        """Run a program to its end."""
        outcome = await self._relay.run(self.name, argv, variables=self.process_env(env))
        stderr = outcome["stderr"]
        if outcome["limit"]:
            stderr += f"[stopped at the {outcome['limit']} limit]"
        return runtimes.ProgramResult(outcome["exit_code"], outcome["stdout"], stderr)

    async def prepare_uv_script(self, script: str | bytes, *_: Any, **__: Any) -> list[str]:
        """Run a script with the sandbox's Python, since nothing can be installed there."""
        content = script.encode() if isinstance(script, str) else script
        path = f".script-{hashlib.sha256(content).hexdigest()}.py"
        await self.write(path, content)
        # Isolated, it cannot import a file that the agent has left under a library's name.
        return ["python3", "-I", path]

    async def run_uv_script(self, *args: Any, **kwargs: Any) -> runtimes.ProgramResult:
        """Raise if the script lacks a package, which its task might read as a wrong answer."""
        result = await super().run_uv_script(*args, **kwargs)
        lines = result.stderr.strip().splitlines()
        lacks_package = lines and lines[-1].startswith("ModuleNotFoundError")
        frames = [line for line in lines if line.startswith("  File ")]
        if lacks_package and len(frames) == 1:
            raise RuntimeError(f"{lines[-1]}. Install it beside Treadle, for the sandbox.")
        return result

    async def write(self, path: str, data: bytes) -> None:
        """Write a file."""
        await self._relay.write(self.name, path, data)

    async def _read(self, path: str, max_bytes: int | None = None) -> bytes:
        return await self._relay.read(self.name, path, max_bytes)


def refuse_what_needs_a_container(environment: Any) -> None:
    """End the process if a task or a harness could only run in a container."""
    if environment.taskset.task_type().NEEDS_CONTAINER:
        sys.exit("The taskset needs a container, and the sandbox has no image.")
    for agent, harness in environment._harnesses.items():
        if type(harness).launch not in (NullHarness.launch, BashHarness.launch):
            sys.exit(
                f"The harness '{harness.config.id}' is a program that cannot run in the sandbox. "
                f"Choose another: --set task_options.config.{agent}.harness.id=bash"
            )


def install(relay: Relay) -> None:
    """Replace the runtimes and the two harnesses, in the process of one episode."""

    def runtime_class(config: Any) -> Any:
        if isinstance(config, SandboxConfig):
            sandbox_class = partial(SandboxRuntime, relay)
            sandbox_class.is_local = True  # type: ignore[attr-defined]
            return sandbox_class
        if isinstance(config, SubprocessConfig):
            # The taskset's own tool servers run in this.
            return SubprocessRuntime
        raise ValueError(f"the taskset asks for the runtime '{config.type}', which is never used")

    runtimes._runtime_cls = runtime_class
    for harness in (NullHarness, BashHarness):
        harness.setup = _skip_setup
        harness.launch = _launch


async def _skip_setup(harness: Any, runtime: Any) -> None:
    """Install nothing."""


async def _launch(
    harness: Any,
    context: Any,
    trace: Any,
    runtime: Any,
    endpoint: str,
    secret: str,
    mcp_urls: dict[str, str],
    data: Any,
    tool_interception_url: str | None = None,
) -> runtimes.ProgramResult:
    """Call the model and its tools until it asks for none. verifiers records each call."""
    if not isinstance(runtime, SandboxRuntime):
        raise ValueError("the environment made a runtime of its own, which is not the sandbox")
    messages = _opening_messages(harness, data)
    async with AsyncExitStack() as stack:
        # The address is on loopback, so there are no certificates to load.
        client = httpx.AsyncClient(timeout=None, verify=False, trust_env=False)
        client.headers["Authorization"] = f"Bearer {secret}"
        await stack.enter_async_context(client)
        tools = _Tools(harness, runtime, client, tool_interception_url)
        await tools.connect(mcp_urls, stack)

        while True:
            body = {"model": context.model, "messages": messages}
            if tools.schemas:
                body["tools"] = tools.schemas
            response = await client.post(f"{endpoint}/chat/completions", json=body)
            if response.is_error:
                # A full context ends the work, and what has been done is scored.
                exit_code = 0 if "context_length_exceeded" in response.text else 1
                return runtimes.ProgramResult(exit_code, "", response.text)
            message = response.json()["choices"][0]["message"]
            messages.append(message)
            if not message.get("tool_calls"):
                return runtimes.ProgramResult(0, "", "")
            for call in message["tool_calls"]:
                messages.append(bound_tool_message(await tools.answer(call)))


def _opening_messages(harness: Any, data: Any) -> list[Message]:
    system_prompt, prompt = harness.resolve_prompt(data)
    system_parts = [system_prompt] if system_prompt else []
    if isinstance(harness, BashHarness):
        system_parts.insert(0, BASH_SYSTEM_PROMPT)
    messages: list[Message] = []
    if system_parts:
        messages.append({"role": "system", "content": "\n\n".join(system_parts)})
    if isinstance(prompt, str):
        return [*messages, {"role": "user", "content": prompt}]
    conversation = [message_to_wire(message) for message in prompt or ()]
    # A conversation that is taken up again may have its system message already.
    if conversation[:1] == messages:
        return conversation
    return messages + conversation


class _Tools:
    """The task's tools, and `bash` if the harness has it."""

    def __init__(
        self, harness: Any, runtime: SandboxRuntime, client: httpx.AsyncClient, gate: str | None
    ) -> None:
        self._harness = harness
        self._runtime = runtime
        self._client = client
        self._gate = gate
        self._has_bash = isinstance(harness, BashHarness)

    async def connect(self, urls: dict[str, str], stack: AsyncExitStack) -> None:
        """Ask the task's servers for their tools."""
        seconds = self._harness.config.tool_timeout
        servers = {name: {"url": url, "timeout": seconds} for name, url in urls.items()}
        self.schemas, self._routes, self._servers = await connect_mcp(
            {"mcpServers": servers}, stack
        )
        if self._has_bash:
            self.schemas.insert(0, BASH_TOOL)

    async def answer(self, call: Message) -> Message:
        """Run a call unless the task's hooks deny it, and return the tool's message."""
        name = call["function"]["name"]
        arguments = json.loads(call["function"]["arguments"])
        if self._gate:
            question = {"tool_call_id": call["id"], "name": name, "arguments": arguments}
            response = await self._client.post(self._gate, json=question)
            decision = response.raise_for_status().json()
            if decision["action"] == "stop":
                raise RuntimeError(decision["reason"])
            if decision["action"] == "deny":
                return decision["message"]

        if name in self._routes:
            content = await call_mcp(self._servers, self._routes, name, arguments)
        elif name == "bash" and self._has_bash:
            command = ["bash", "-c", str(arguments.get("command", ""))]
            result = await self._runtime.run(command, self._harness.config.env)
            content = result.stdout + result.stderr
        else:
            content = f"Error: there is no tool '{name}'."
        return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": content}
