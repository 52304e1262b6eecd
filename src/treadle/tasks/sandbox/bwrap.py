"""The command line that shuts a program in, with bubblewrap and util-linux."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from treadle.errors import UserError
from treadle.tasks.scratch import work_folder

WORK = "/sandbox"
SYSTEM = (
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc/alternatives",
    "/etc/ld.so.cache",
)
PROJECT_FOLDERS = (
    "/usr/src",
    "/usr/app",
    "/usr/local/src",
    "/usr/local/app",
)  # where containers keep users' files
# Of a virtual environment or the like. Its folder is not shown whole, as it may be the user's project too.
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
FILE_BYTES = 2**28  # of one file, and of /tmp
OPT_OUT = 'To run the code with all your own rights instead, pass isolation="none".'
HOW_TO_ALLOW = """\
The system or the container must allow new user namespaces. On Ubuntu 24.04 and later, AppArmor forbids them until
bubblewrap has a profile:
  echo 'abi <abi/4.0>, profile bwrap {bwrap} flags=(unconfined) {{ userns, }}' | sudo tee /etc/apparmor.d/bwrap
  sudo apparmor_parser --replace /etc/apparmor.d/bwrap"""


def environment(home: str) -> dict[str, str]:
    path = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    return {"PATH": path, "HOME": home, "LANG": "C.UTF-8", "PYTHONHASHSEED": "0", **threads}


def walled(folder: Path, user: int | None, memory: int, processes: int) -> list[str]:
    """Return the words that run a program in `folder`, whose parent is the sandbox's too."""
    words = namespaces(user)
    if _can_limit_tmpfs(words[0]):
        for place in ("/tmp", "/dev/shm"):
            words += ["--perms", "1777", "--size", str(FILE_BYTES), "--tmpfs", place]
    else:  # without a limit, files in memory could fill the machine
        words += temporary_folders(folder.parent)
    words += ["--bind", str(folder), WORK, "--chdir", WORK]
    for place in SYSTEM:
        words += _read_only(Path(place))
    hidden = [place for place in PROJECT_FOLDERS if Path(place).is_dir()]
    for place in hidden:
        words += ["--tmpfs", place]
    for prefix in dict.fromkeys((sys.base_prefix, sys.prefix)):
        for part in installed_parts(Path(prefix)):
            words += _read_only(part)
    for place in (*hidden, "/dev", "/"):
        words += ["--remount-ro", place]
    words += ["--", *as_user(user)]
    return [
        *words,
        "prlimit",
        f"--as={memory}",
        f"--nproc={processes}",
        f"--fsize={FILE_BYTES}",
        "--core=0",
        "--",
    ]


def namespaces(user: int | None, *, network: bool = False) -> list[str]:
    """Return how every sandbox's command line begins: it has no files yet, and ends with the process that starts it."""
    words = [
        shutil.which("bwrap") or "bwrap",
        "--die-with-parent",
        "--new-session",
        "--cap-drop",
        "ALL",
    ]
    words += [f"--unshare-{kind}" for kind in ("pid", "ipc", "uts", "cgroup-try")]
    if not network:
        words += ["--unshare-net"]
    if user:
        words += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    else:
        words += ["--unshare-user"]
    return [*words, "--proc", "/proc", "--dev", "/dev"]


def temporary_folders(parent: Path) -> list[str]:
    """Make a sandbox's own /tmp and /dev/shm on disk, and return the words that put them in place."""
    words = []
    for place in ("/tmp", "/dev/shm"):
        folder = parent / Path(place).name
        folder.mkdir(exist_ok=True)
        folder.chmod(0o1777)
        words += ["--bind", str(folder), place]
    return words


def installed_parts(prefix: Path) -> list[Path]:
    if str(prefix) in ("/", "/usr", "/usr/local"):  # which are the system's
        return []
    return [prefix / part for part in INSTALLED_PARTS if (prefix / part).exists()]


def as_user(user: int | None) -> list[str]:
    """The kernel does not limit root's processes, so root's programs run as a `user` that owns nothing else."""
    if not user:
        return []
    return ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "--inh-caps=-all"]


def lend(folder: Path) -> int | None:
    """Give the folder to the user that programs will run as, if that is another."""
    if os.geteuid():
        return None
    user = 2**30 + int.from_bytes(os.urandom(3))
    os.chown(folder, user, -1)
    folder.chmod(0o755)  # bubblewrap enters it as a root without powers
    return user


def _read_only(place: Path) -> list[str]:
    words = []
    for parent in reversed(place.parents[:-1]):  # or bubblewrap makes them for root alone
        words += ["--dir", str(parent)]
    return [*words, "--ro-bind-try", str(place), str(place)]


@cache
def _can_limit_tmpfs(bwrap: str) -> bool:
    """`--size` came with bubblewrap 0.7, and Ubuntu 22.04 has 0.6.1."""
    usage = subprocess.run([bwrap, "--help"], capture_output=True, text=True, timeout=60)
    return "--size" in usage.stdout


@cache
def require_bubblewrap(opt_out: str = OPT_OUT) -> None:
    """Refuse to go on where no sandbox can be made. `opt_out` tells the user how to do without one."""
    bwrap = shutil.which("bwrap")
    if not bwrap:
        raise UserError(f"A sandbox needs bubblewrap, on Linux: apt install bubblewrap. {opt_out}")
    with work_folder() as parent:
        folder = parent / "work"
        folder.mkdir()
        words = [*walled(folder, lend(folder), 2**30, 16), sys.executable, "-c", ""]
        trial = subprocess.run(
            words, env=environment(WORK), capture_output=True, text=True, timeout=60
        )
    if trial.returncode:
        remedy = HOW_TO_ALLOW.format(bwrap=Path(bwrap).resolve())
        raise UserError(
            f"bubblewrap cannot make a sandbox here: {trial.stderr.strip()}\n{remedy}\n{opt_out}"
        )
