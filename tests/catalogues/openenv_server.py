"""Two environments on the real `openenv`, at /lock and /count. Run it with that package's Python."""

import asyncio
import socket
import sys

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server.http_server import create_fastapi_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Action, Observation, State

TASKS = {"train": 12, "test": 3}


class Told(Observation):
    text: str


class Lock(MCPEnvironment):
    """Its actions are tool calls, and it lists its tasks. A task's code is 100 plus its index."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        tools = FastMCP("lock")

        @tools.tool
        def hint() -> str:
            """Read the note on the lock."""
            return f"The code is {self.code}."

        @tools.tool
        def unlock(code: int) -> str:
            """Try a code."""
            self.is_open = code == self.code
            return "Open." if self.is_open else "Shut."

        super().__init__(tools)
        self.is_open = False

    def reset(self, seed=None, episode_id=None, split=None, index=None):
        assert index < TASKS[split]
        self.code = 100 + index
        return Told(text=f"Open lock {index} of {split}.")

    async def step_async(self, action, timeout_s=None, **options):
        observation = await super().step_async(action, timeout_s, **options)
        if isinstance(action, CallToolAction):
            observation.done = self.is_open
            observation.reward = 1 if self.is_open else -0.25
        return observation

    def _step_impl(self, action, timeout_s=None, **options):
        raise NotImplementedError

    def list_splits(self):
        return list(TASKS)

    def num_tasks(self, split):
        return TASKS[split]

    @property
    def state(self):
        return State()


class Say(Action):
    number: int


class Count(Environment):
    """It wants the number after its seed, and has room for one episode. Some numbers break it."""

    def reset(self, seed=None, episode_id=None):
        self.wanted = seed + 1
        return Told(text=f"What follows {seed}?")

    async def step_async(self, action, timeout_s=None, **options):
        if action.number == -1:
            raise RuntimeError("The counter broke.")
        if action.number == -2:
            return Told(text="x" * 2**25)
        if action.number == -3:
            await asyncio.sleep(3600)
        return Told(text="Done.", reward=float(action.number == self.wanted), done=True)

    def step(self, action, timeout_s=None, **options):
        raise NotImplementedError

    @property
    def state(self):
        return State()


app = FastAPI()
lock = create_fastapi_app(Lock, CallToolAction, CallToolObservation, 32, env_name="lock")
app.mount("/lock", lock)
app.mount("/count", create_fastapi_app(Count, Say, Told, env_name="count"))
listening = socket.socket(fileno=int(sys.argv[1]))
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listening])
