"""A film of one episode."""

import math
from typing import Any

import numpy as np

from treadle.control.envs.steps import Envs
from treadle.errors import EnvFailed, UserError, require

MOST_SECONDS, MOST_FRAMES_A_SECOND = 30, 30
REMEDY = (
    "For a video, render() must return a picture when render_mode is 'rgb_array'. "
    "Without a screen, MuJoCo needs MUJOCO_GL=egl or MUJOCO_GL=osmesa, and that library."
)


def _picture(envs: Envs) -> np.ndarray:
    try:
        frame = envs.render()
    except EnvFailed as error:
        raise EnvFailed(f"{error.problem}\n{REMEDY}") from None
    if np.ndim(frame) != 3:
        raise EnvFailed(f"It gave no picture. {REMEDY}")
    return np.array(frame, np.uint8)


def check_format(suffix: str) -> None:
    if suffix not in (".gif", ".mp4"):
        raise UserError("video: the file's name must end in .gif or .mp4.")
    require("imageio", "A video")
    if suffix == ".mp4":
        require("imageio-ffmpeg", "An MP4 file")


class Clip:
    def __init__(self, steps_per_second: float) -> None:
        self._every = math.ceil(steps_per_second / MOST_FRAMES_A_SECOND)
        self._rate, self._steps, self._frames = steps_per_second / self._every, 0, list[Any]()

    def film(self, envs: Envs) -> None:
        """Before each step."""
        if self._steps % self._every == 0 and len(self._frames) < MOST_SECONDS * self._rate:
            self._frames.append(_picture(envs))
        self._steps += 1

    def encode(self, suffix: str) -> bytes:
        import imageio.v2 as imageio

        gif, mp4 = (
            {"duration": 1000 / self._rate, "loop": 0},
            {"fps": self._rate, "macro_block_size": 2},
        )
        options: Any = gif if suffix == ".gif" else mp4
        return imageio.mimwrite("<bytes>", self._frames, format=suffix, **options)
