"""Builds the command line that isolates a program, with bubblewrap and util-linux.

Bubblewrap starts from an empty file system, and its arguments add one mount after another. Their
order matters: a later mount covers an earlier one.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from treadle.errors import UserError
from treadle.tasks.scratch import work_folder

# Where the work folder appears in a sandbox.
WORK_FOLDER = "/sandbox"
SYSTEM_PATHS = (
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc/alternatives",
    "/etc/ld.so.cache",
)
# Containers keep users' files here, so these parts of /usr are hidden.
PROJECT_FOLDERS = ("/usr/src", "/usr/app", "/usr/local/src", "/usr/local/app")
TEMPORARY_FOLDERS = ("/tmp", "/dev/shm")
# What is shown of a virtual environment or the like, whose folder may be the user's project too.
INSTALLED_PARTS = (
    "bin",
    "lib",
    "lib64",
    "libexec",
    "include",
    "share",
    "ssl",
    "conf",
    "pyvenv.cfg",
)
# The limit for one file, and for all of /tmp.
MAX_FILE_BYTES = 2**28
PROBE_SECONDS = 60

OPT_OUT = 'To run the code with all your own rights instead, pass isolation="none".'
HOW_TO_ALLOW = (
    "The system or the container must allow new user namespaces. "
    "On Ubuntu 24.04 and later, AppArmor forbids them until\n"
    "bubblewrap has a profile:\n"
    "  echo 'abi <abi/4.0>, profile bwrap {bwrap} flags=(unconfined) {{ userns, }}'"
    " | sudo tee /etc/apparmor.d/bwrap\n"
    "  sudo apparmor_parser --replace /etc/apparmor.d/bwrap"
)


def environment(home: str) -> dict[str, str]:
    """Return all the environment variables that a model's code gets."""
    return {
        "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin",
        "HOME": home,
        "LANG": "C.UTF-8",
        "PYTHONHASHSEED": "0",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }


def command_prefix(
    folder: Path,
    user: int | None,
    *,
    memory_bytes: int,
    processes: int,
    mounts: Mapping[str, Path] | None = None,
) -> list[str]:
    """Return the arguments that go before a program to run it in `folder`, isolated and limited.

    The folder's parent must belong to the sandbox too, since its /tmp may be made there.
    `mounts` are further folders to write in, by the place where each appears.
    """
    arguments = namespace_arguments(user)
    if _can_limit_tmpfs(_program()):
        for place in TEMPORARY_FOLDERS:
            arguments += ["--perms", "1777", "--size", str(MAX_FILE_BYTES), "--tmpfs", place]
    else:
        # Without a limit, files in memory could fill the machine.
        arguments += make_temporary_folders(folder.parent)
    arguments += ["--bind", str(folder), WORK_FOLDER, "--chdir", WORK_FOLDER]
    arguments += _system_mounts(mounts or {})
    arguments += ["--", *switch_user_arguments(user)]
    arguments += ["prlimit", f"--as={memory_bytes}", f"--nproc={processes}"]
    arguments += [f"--fsize={MAX_FILE_BYTES}", "--core=0", "--"]
    return arguments


def _system_mounts(writable: Mapping[str, Path]) -> list[str]:
    """Return the arguments that show the system and this Python. Only `writable` can be changed."""
    arguments = []
    for place in SYSTEM_PATHS:
        arguments += _read_only_mount(Path(place))
    hidden = [place for place in PROJECT_FOLDERS if Path(place).is_dir()]
    for place in hidden:
        arguments += ["--tmpfs", place]
    for prefix in dict.fromkeys((sys.base_prefix, sys.prefix)):
        for part in installed_parts(Path(prefix)):
            arguments += _read_only_mount(part)
    for place, folder in writable.items():
        arguments += [*_parent_folders(Path(place)), "--bind", str(folder), place]
    for place in (*hidden, "/dev", "/"):
        arguments += ["--remount-ro", place]
    return arguments


def can_mount(place: str) -> bool:
    """Say whether a folder can appear at this place, and neither cover the system nor lie in it."""
    path = Path(place)
    taken = [Path(other) for other in (*SYSTEM_PATHS, "/proc", "/dev", WORK_FOLDER)]
    if any(path.is_relative_to(other) and Path(other).is_dir() for other in PROJECT_FOLDERS):
        taken = []
    for prefix in (sys.base_prefix, sys.prefix):
        taken += installed_parts(Path(prefix))
    return not any(path.is_relative_to(other) or other.is_relative_to(path) for other in taken)


def _read_only_mount(place: Path) -> list[str]:
    return [*_parent_folders(place), "--ro-bind-try", str(place), str(place)]


def _parent_folders(place: Path) -> list[str]:
    arguments = []
    # Left to itself, bubblewrap would make the parent folders so that only root can enter them.
    for parent in reversed(place.parents[:-1]):
        arguments += ["--dir", str(parent)]
    return arguments


def namespace_arguments(user: int | None, *, network: bool = False) -> list[str]:
    """Return how every sandbox's command line begins.

    Such a sandbox has no files yet, and ends with the process that starts it.
    """
    arguments = [_program(), "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    arguments += ["--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
    if not network:
        arguments.append("--unshare-net")
    if user is None:
        arguments.append("--unshare-user")
    else:
        # `setpriv` needs these to switch to the user.
        arguments += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    return [*arguments, "--proc", "/proc", "--dev", "/dev"]


def make_temporary_folders(parent: Path) -> list[str]:
    """Make a sandbox's /tmp and /dev/shm on disk, and return the arguments that mount them."""
    arguments = []
    for place in TEMPORARY_FOLDERS:
        folder = parent / Path(place).name
        folder.mkdir(exist_ok=True)
        folder.chmod(0o1777)
        arguments += ["--bind", str(folder), place]
    return arguments


def installed_parts(prefix: Path) -> list[Path]:
    """Return what has to be shown of an installation, unless it is part of the system anyway."""
    if str(prefix) in ("/", "/usr", "/usr/local"):
        return []
    return [prefix / part for part in INSTALLED_PARTS if (prefix / part).exists()]


def assign_user(folder: Path) -> int | None:
    """Under root, give a work folder to a new user id and return that. Otherwise return None.

    The kernel does not limit root's processes, so they run as a user that owns nothing else.
    """
    if os.geteuid() != 0:
        return None
    user = 2**30 + int.from_bytes(os.urandom(3))
    os.chown(folder, uid=user, gid=-1)
    # Bubblewrap enters the folder as a root that has no capabilities.
    folder.chmod(0o755)
    return user


def switch_user_arguments(user: int | None) -> list[str]:
    """Return the arguments that go before a program to run it as the user from `assign_user`."""
    if user is None:
        return []
    return ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "--inh-caps=-all"]


def _program() -> str:
    return shutil.which("bwrap") or "bwrap"


@cache
def _can_limit_tmpfs(program: str) -> bool:
    """Look for `--size`, which came with bubblewrap 0.7. Ubuntu 22.04 has 0.6.1."""
    usage = subprocess.run(
        [program, "--help"], capture_output=True, text=True, timeout=PROBE_SECONDS
    )
    return "--size" in usage.stdout


@cache
def require_bubblewrap(opt_out: str = OPT_OUT) -> None:
    """Refuse to go on where no sandbox can be made. `opt_out` tells how to do without one."""
    program = shutil.which("bwrap")
    if not program:
        raise UserError(f"A sandbox needs bubblewrap, on Linux: apt install bubblewrap. {opt_out}")
    with work_folder() as parent:
        folder = parent / "work"
        folder.mkdir()
        prefix = command_prefix(folder, assign_user(folder), memory_bytes=2**30, processes=16)
        trial = subprocess.run(
            [*prefix, sys.executable, "-c", ""],
            env=environment(WORK_FOLDER),
            capture_output=True,
            text=True,
            timeout=PROBE_SECONDS,
        )
    if trial.returncode != 0:
        remedy = HOW_TO_ALLOW.format(bwrap=Path(program).resolve())
        raise UserError(
            f"bubblewrap cannot make a sandbox here: {trial.stderr.strip()}\n{remedy}\n{opt_out}"
        )
