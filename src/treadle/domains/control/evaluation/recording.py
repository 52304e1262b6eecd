"""`--record`: writes the episodes that are played as a Minari dataset."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from treadle.console.terminal import Terminal
from treadle.console.text import count
from treadle.control.evaluation.episodes import PlayedEpisode
from treadle.control.logs.minari_datasets import MinariRecorder, recording
from treadle.errors import RunFailed


def record_episodes(
    play: Callable[..., Iterator[PlayedEpisode]], total: int, folder: Path
) -> Iterator[PlayedEpisode]:
    """Yield the `total` episodes of `play`, which takes a last wrapper as `around`.

    Demonstrations are dear, so those that have ended are kept if a later one fails or is stopped.
    """
    ended = 0
    recorders: list[MinariRecorder] = []
    with recording(folder) as recorder_of:

        def wrap_env(env: Any) -> MinariRecorder:
            recorder = recorder_of(env)
            # An episode that failed may hold NaN.
            recorder.keeps_unfinished = False
            recorders.append(recorder)
            return recorder

        try:
            for episode in play(around=wrap_env):
                ended += 1
                # If the last episode was cut off by a limit of ours, only closing writes it.
                if ended == total:
                    recorders[-1].keeps_unfinished = True
                yield episode
            return
        except (KeyboardInterrupt, RunFailed) as error:
            if not ended:
                raise
            stopped_by = error
    Terminal().say(f"{folder} holds the {count(ended, 'episode')} that had ended.")
    raise stopped_by
