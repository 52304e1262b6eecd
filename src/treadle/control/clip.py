"""Records a video of one episode."""

import math
from typing import Any

import numpy as np

from treadle.control.envs.steps import Envs
from treadle.errors import EnvFailed, UserError, require

MAX_SECONDS = 30
MAX_FRAMES_PER_SECOND = 30
REMEDY = (
    "For a video, render() must return a picture when render_mode is 'rgb_array'. "
    "Without a screen, MuJoCo needs MUJOCO_GL=egl or MUJOCO_GL=osmesa, and that library."
)


def check_format(suffix: str) -> None:
    """Raise `UserError` unless a video file with this suffix can be written."""
    if suffix not in (".gif", ".mp4"):
        raise UserError("video: the file's name must end in .gif or .mp4.")
    require("imageio", "A video")
    if suffix == ".mp4":
        require("imageio-ffmpeg", "An MP4 file")


class Clip:
    """The frames of an episode's start, thinned out so that they play in real time."""

    def __init__(self, steps_per_second: float) -> None:
        self._steps_per_frame = math.ceil(steps_per_second / MAX_FRAMES_PER_SECOND)
        self._frames_per_second = steps_per_second / self._steps_per_frame
        self._steps = 0
        self._frames: list[Any] = []

    def record_frame(self, envs: Envs) -> None:
        """Take the first environment's picture if one is due. Call this before each step."""
        has_room = len(self._frames) < MAX_SECONDS * self._frames_per_second
        if has_room and self._steps % self._steps_per_frame == 0:
            self._frames.append(_render(envs))
        self._steps += 1

    def encode(self, suffix: str) -> bytes:
        """Return the contents of a `.gif` or an `.mp4` file."""
        import imageio.v2 as imageio  # optional

        options: Any
        if suffix == ".gif":
            options = {"duration": 1000 / self._frames_per_second, "loop": 0}
        else:
            options = {"fps": self._frames_per_second, "macro_block_size": 2}
        return imageio.mimwrite("<bytes>", self._frames, format=suffix, **options)


def _render(envs: Envs) -> np.ndarray:
    """Return a picture, [height, width, channels]."""
    try:
        frame = envs.render()
    except EnvFailed as error:
        raise EnvFailed(f"{error.problem}\n{REMEDY}") from None
    if np.ndim(frame) != 3:
        raise EnvFailed(f"It gave no picture. {REMEDY}")
    return np.array(frame, np.uint8)
