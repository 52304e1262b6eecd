"""Tasks for Inspect. A sample's `mode` says how its episode goes."""

import os

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import get_model
from inspect_ai.scorer import Score, accuracy, includes, scorer
from inspect_ai.solver import solver
from inspect_ai.tool import bash
from inspect_ai.util import sandbox


@solver
def by_mode():
    async def solve(state, generate):
        mode = state.metadata.get("mode")
        if mode == "file":
            state.tools = [bash()]
        if mode == "critic":
            await get_model(role="critic").generate("Any advice?")
        await get_model().count_tokens(state.messages)
        return await generate(state)

    return solve


@scorer(metrics=[accuracy()])
def graded():
    async def score(state, target):
        mode = state.metadata.get("mode")
        if mode == "raise":
            raise KeyError("a bug in the scorer")
        if mode == "crash":
            os._exit(3)
        if mode == "nonsense":
            return Score(value="splendid")
        if mode == "grade":
            await get_model(role="grader").generate("Is it right?")
        answer = state.output.completion
        if mode == "file":
            answer = (await sandbox().read_file("answer.txt")).strip()
        return Score(value="C" if answer == target.text else "P" if answer else "I")

    return score


@task
def words(words="cat,dog"):
    samples = [Sample(input=f"Say {word}.", target=word) for word in words.split(",")]
    return Task(dataset=samples, solver=by_mode(), scorer=[graded(), includes()], sandbox="local")


@task
def with_an_image():
    return Task([Sample(input="Hello")], scorer=includes(), sandbox=("docker", "compose.yaml"))
