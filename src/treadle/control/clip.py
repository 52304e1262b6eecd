"""A film of one episode."""

from pathlib import Path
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


class Clip:
    def __init__(self, path: Path, steps_per_second: float) -> None:
        if path.suffix not in (".gif", ".mp4"):
            raise UserError(f"video: {path} must end in .gif or .mp4.")
        require("imageio", "A video")
        if path.suffix == ".mp4":
            require("imageio-ffmpeg", "An MP4 file")
        self.path, self._every = path, -int(-steps_per_second // MOST_FRAMES_A_SECOND)
        self._rate, self._steps, self._frames = steps_per_second / self._every, 0, list[Any]()

    def film(self, envs: Envs) -> None:
        """Before each step."""
        if self._steps % self._every == 0 and len(self._frames) < MOST_SECONDS * self._rate:
            self._frames.append(_picture(envs))
        self._steps += 1

    def write(self) -> None:
        import imageio.v2 as imageio

        self.path.parent.mkdir(parents=True, exist_ok=True)
        is_gif = self.path.suffix == ".gif"
        options: Any = (
            {"duration": 1000 / self._rate, "loop": 0} if is_gif else {"fps": self._rate, "macro_block_size": 2}
        )
        imageio.mimwrite(self.path, self._frames, **options)
