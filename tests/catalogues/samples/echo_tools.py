"""A taskset for verifiers with one agent, whose tool is served by a process of its own."""

import verifiers.v1 as vf

__all__ = ["EchoTaskset"]


class EchoTools(vf.Toolset[vf.ToolsetConfig]):
    TOOL_PREFIX = "echo"

    @vf.tool
    def twice(self, text: str) -> str:
        """Repeat a text."""
        return text * 2


class EchoTask(vf.Task[vf.TaskData]):
    @classmethod
    def toolsets(cls, config):
        return [EchoTools(vf.ToolsetConfig())]

    @vf.reward
    async def used_the_tool(self, trace: vf.Trace) -> float:
        return float(any(message.content == "haha" for message in trace.tool_messages))


class EchoTaskset(vf.Taskset[EchoTask, vf.TasksetConfig]):
    def load(self):
        return [EchoTask(vf.TaskData(prompt="Laugh."), self.config.task)]


if __name__ == "__main__":
    EchoTools.run()
