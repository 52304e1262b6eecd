"""The `reasoning_gym` reward."""

import json
import sys
from functools import lru_cache
from typing import Any

from treadle.tasks.rewards.thoughts import USUAL_FORMAT, ThoughtFormat, after_thoughts
from treadle.tasks.sandbox.sandbox import Isolation, Sandbox

SCORE_SECONDS = 5  # for each answer
# A fork for each answer, so that none can spoil another's score.
SCORING = f"""
import json, os, signal, sys, reasoning_gym
name, options, index, answers = json.load(sys.stdin)
dataset = reasoning_gym.create_dataset(name, **options)
entry, verdicts = dataset[index], []
for answer in answers:
    if not os.fork():
        try:
            os.closerange(1, 3)
            signal.setitimer(signal.ITIMER_PROF, {SCORE_SECONDS})
            os._exit(42 if dataset.score_answer(answer, entry) == 1 else 0)
        finally:
            os._exit(0)
    verdicts.append(os.waitstatus_to_exitcode(os.wait()[1]) == 42)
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
    """1 where the generator gives full marks. Its partial credit, for text that contains the answer, is unused."""
    from reasoning_gym.utils import extract_answer

    texts = [
        completion if isinstance(completion, str) else completion[-1]["content"]
        for completion in completions
    ]
    replies = list(map(after_thoughts, texts, thought_format or [USUAL_FORMAT] * len(texts)))
    answers = [(extract_answer(reply or "") or reply or "").strip() for reply in replies]
    scores = _scores(answers, generator[0], index[0], isolation)
    return [0.0 if reply is None else score for reply, score in zip(replies, scores, strict=True)]


def _scores(answers: list[str], generator: str, index: int, isolation: Isolation) -> list[float]:
    from reasoning_gym.dataset import ProceduralDataset

    dataset = _dataset(generator)
    if type(dataset).score_answer is ProceduralDataset.score_answer:  # it only compares text
        entry = dataset[index]
        return [float(dataset.score_answer(answer, entry) == 1) for answer in answers]
    with Sandbox(
        seconds=30 + SCORE_SECONDS * len(answers), memory_mb=2048, isolation=isolation
    ) as sandbox:
        job = json.dumps(
            [*json.loads(generator), index, answers]
        )  # several scorers evaluate what they are given
        result = sandbox.run([sys.executable, "-c", SCORING], job)
    if not result.ok:
        raise RuntimeError(
            f"reasoning-gym's scorer failed ({result.limit or result.exit_code}):\n{result.output}"
        )
    return [float(verdict) for verdict in json.loads(result.output.splitlines()[-1])]


@lru_cache(maxsize=64)
def _dataset(generator: str) -> Any:
    from reasoning_gym import create_dataset

    name, options = json.loads(generator)
    return create_dataset(name, **options)
