"""A taskset for verifiers. A row's `mode` says how its episode goes."""

import asyncio
import os

import verifiers.v1 as vf

__all__ = ["WordEnv", "WordTaskset"]

PRINT_FILE = "print(open('answer.txt').read().strip())"


class WordData(vf.TaskData):
    answer: str
    mode: str = "reply"


class WordTask(vf.Task[WordData]):
    @vf.reward(weight=2.0)
    async def correct(self, trace: vf.Trace, runtime: vf.Runtime) -> float:
        if self.data.mode == "raise":
            raise KeyError("a bug in the reward")
        if self.data.mode == "crash":
            os._exit(3)
        if self.data.mode == "hang":
            await asyncio.sleep(1000)
        if self.data.mode == "file":
            result = await runtime.run_uv_script(PRINT_FILE)
            return float(result.stdout.strip() == self.data.answer)
        return float(trace.last_reply == self.data.answer)

    @vf.metric
    async def letters(self, trace: vf.Trace) -> float:
        return len(trace.last_reply)


class WordTaskset(vf.Taskset[WordTask, vf.TasksetConfig]):
    def load(self):
        for word in ("cat", "dog", "owl"):
            yield WordTask(WordData(prompt=f"Say {word}.", answer=word), self.config.task)


class WordEnvConfig(vf.EnvConfig):
    speaker: vf.AgentConfig = vf.AgentConfig()
    rival: vf.AgentConfig = vf.AgentConfig(harness={"id": "null"})


class WordEnv(vf.Env[WordEnvConfig]):
    async def run(self, task, agents):
        if task.data.mode == "chat":
            async with agents.speaker.interaction(task) as interaction:
                await interaction.turn()
                await interaction.turn("Once more.")
            return
        await agents.speaker.run(task)
        if task.data.mode == "duel":
            await agents.rival.run(task)
