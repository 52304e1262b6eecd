"""Makes a virtual environment for a catalogue whose packages conflict with Treadle's."""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import filelock
import platformdirs
import uv

from treadle.errors import UserError
from treadle.runtime.security.redaction import redact

FOLDER_VARIABLE = "TREADLE_ENVIRONMENTS"
INSTALL_SECONDS = 1200
# This file is written last. A folder without it is made again.
COMPLETE = "complete.txt"
# No catalogue runs the model, and torch would bring gigabytes of CUDA libraries with it.
ALWAYS_LEFT_OUT = ("torch",)
OUTPUT_SHOWN_CHARACTERS = 2000


class Packages(NamedTuple):
    """What an environment holds. A change to any field gives a new environment."""

    name: str
    requirements: tuple[str, ...]
    python: str = ">=3.11"
    # Packages that the requirements ask for, and that the script can do without.
    left_out: tuple[str, ...] = ()


def interpreter(packages: Packages) -> Path:
    """Return the Python of the environment with these packages, and make it if it is not there."""
    folder = _folder_of(packages)
    if _is_complete(folder):
        return _python_in(folder)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{folder}.lock", timeout=2 * INSTALL_SECONDS):
            # Another process may have made it while this one waited.
            if not _is_complete(folder):
                _install(packages, folder)
    except OSError as error:
        raise UserError(
            f"The environment for {packages.name} could not be made in {folder.parent}: {error} "
            f"Name another folder in the variable {FOLDER_VARIABLE}."
        ) from None
    return _python_in(folder)


def _folder_of(packages: Packages) -> Path:
    parent = os.getenv(FOLDER_VARIABLE) or platformdirs.user_cache_path("treadle") / "environments"
    digest = hashlib.sha256(repr(tuple(packages)).encode()).hexdigest()
    return Path(parent).absolute() / f"{packages.name}-{digest[:12]}"


def _python_in(folder: Path) -> Path:
    return folder / "bin" / "python"


def _is_complete(folder: Path) -> bool:
    # The interpreter is a link, to a Python that may have been removed since.
    return (folder / COMPLETE).exists() and _python_in(folder).exists()


def _install(packages: Packages, folder: Path) -> None:
    print(
        f"Installing {' '.join(packages.requirements)} into {folder}. This is done once.",
        file=sys.stderr,
        flush=True,
    )
    shutil.rmtree(folder, ignore_errors=True)
    try:
        _run_uv(packages, folder, "venv", "--no-project", "--python", packages.python, str(folder))
        left_out = (*ALWAYS_LEFT_OUT, *packages.left_out)
        never_needed = [f"{name}; sys_platform == 'never'\n" for name in left_out]
        (folder / "overrides.txt").write_text("".join(never_needed))
        # uv would split a longer path at its spaces.
        overrides = f"{folder.name}/overrides.txt"
        options = ["--python", str(_python_in(folder)), "--overrides", overrides]
        _run_uv(packages, folder, "pip", "install", *options, *packages.requirements)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    (folder / COMPLETE).write_text("\n".join(packages.requirements) + "\n")


def _run_uv(packages: Packages, folder: Path, *arguments: str) -> None:
    try:
        # In the user's working folder, uv would follow the settings of the project there.
        subprocess.run(
            [uv.find_uv_bin(), "--quiet", *arguments],
            cwd=folder.parent,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=INSTALL_SECONDS,
            check=True,
        )
        return
    except subprocess.TimeoutExpired:
        problem = f"It took over {INSTALL_SECONDS} s."
    except subprocess.CalledProcessError as error:
        problem = redact(error.stderr.strip())[-OUTPUT_SHOWN_CHARACTERS:]
    raise UserError(
        f"uv could not install {' '.join(packages.requirements)}.\n{problem}\n"
        "Or install that into an environment yourself, and name its interpreter with "
        "--set task_options.python=PATH."
    )
