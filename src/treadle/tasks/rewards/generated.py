"""The `reasoning_gym` reward, which asks the generator of a row to score the replies."""

import json
import sys
from functools import lru_cache
from typing import Any

from treadle.tasks.rewards.thoughts import DEFAULT_THOUGHT_FORMAT, ThoughtFormat, after_thoughts
from treadle.tasks.sandbox.sandbox import Isolation, Sandbox

STARTUP_SECONDS = 30
SECONDS_PER_ANSWER = 5
MEMORY_MB = 2048

# This program runs in the sandbox. It forks for each answer, so that none can spoil another's
# score. The exit status for full marks is one that a crash or a plain `exit()` does not give.
SCORING_PROGRAM = f"""
import json, os, signal, sys
import reasoning_gym

FULL_MARKS = 42
name, options, index, answers = json.load(sys.stdin)
dataset = reasoning_gym.create_dataset(name, **options)
entry = dataset[index]
verdicts = []
for answer in answers:
    if os.fork() == 0:
        try:
            os.closerange(1, 3)
            signal.setitimer(signal.ITIMER_PROF, {SECONDS_PER_ANSWER})
            if dataset.score_answer(answer, entry) == 1:
                os._exit(FULL_MARKS)
        finally:
            os._exit(0)
    _, status = os.wait()
    verdicts.append(os.waitstatus_to_exitcode(status) == FULL_MARKS)
print("\\n" + json.dumps(verdicts))
"""


def reasoning_gym(
    completions: list[Any],
    generator: list[str],
    index: list[int],
    thought_format: list[ThoughtFormat] | None = None,
    *,
    isolation: Isolation = "bubblewrap",
) -> list[float]:
    """Return 1 for each completion to which the generator gives full marks.

    Its partial credit, for a text that merely contains the answer, is not used.
    """
    if not thought_format:
        thought_format = [DEFAULT_THOUGHT_FORMAT] * len(completions)
    texts = [_text_of(completion) for completion in completions]
    replies = list(map(after_thoughts, texts, thought_format))
    answers = [_answer_in(reply) for reply in replies]

    # All completions are of one row.
    scores = _score(answers, generator[0], index[0], isolation)
    for position, reply in enumerate(replies):
        if reply is None:
            scores[position] = 0.0
    return scores


def _text_of(completion: Any) -> str:
    if isinstance(completion, str):
        return completion
    return completion[-1]["content"]


def _answer_in(reply: str | None) -> str:
    """Return what is between the reply's answer tags, or all of it if it has none."""
    from reasoning_gym.utils import extract_answer

    if reply is None:
        return ""
    tagged = extract_answer(reply)
    if tagged:
        return tagged.strip()
    return reply.strip()


def _score(answers: list[str], generator: str, index: int, isolation: Isolation) -> list[float]:
    from reasoning_gym.dataset import ProceduralDataset

    dataset = _dataset(generator)
    # The default scorer only compares text. Several others evaluate what they are given.
    if type(dataset).score_answer is not ProceduralDataset.score_answer:
        return _score_in_sandbox(answers, generator, index, isolation)
    entry = dataset[index]
    return [float(dataset.score_answer(answer, entry) == 1) for answer in answers]


def _score_in_sandbox(
    answers: list[str], generator: str, index: int, isolation: Isolation
) -> list[float]:
    name, options = json.loads(generator)
    request = json.dumps([name, options, index, answers])
    seconds = STARTUP_SECONDS + SECONDS_PER_ANSWER * len(answers)
    with Sandbox(seconds=seconds, memory_mb=MEMORY_MB, isolation=isolation) as sandbox:
        result = sandbox.run([sys.executable, "-c", SCORING_PROGRAM], stdin=request)
    if not result.ok:
        cause = result.limit or result.exit_code
        raise RuntimeError(f"reasoning-gym's scorer failed ({cause}):\n{result.output}")
    verdicts = json.loads(result.output.splitlines()[-1])
    return [float(verdict) for verdict in verdicts]


@lru_cache(maxsize=64)
def _dataset(generator: str) -> Any:
    """Build the data set of a row's `generator` column, which is its name and options in JSON."""
    from reasoning_gym import create_dataset

    name, options = json.loads(generator)
    return create_dataset(name, **options)
