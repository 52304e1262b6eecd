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
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
FILE_BYTES = 2**28  # of one file, and of /tmp
OPT_OUT = 'To run the code with all your own rights instead, pass isolation="none".'


def environment(home: str) -> dict[str, str]:
    path = f"{Path(sys.executable).parent}:/usr/local/bin:/usr/bin:/bin"
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    return {"PATH": path, "HOME": home, "LANG": "C.UTF-8", "PYTHONHASHSEED": "0", **threads}


def walled(folder: Path, user: int | None, memory: int, processes: int) -> list[str]:
    """The kernel does not limit root's processes, so root's programs run as a `user` that owns nothing else."""
    words = [shutil.which("bwrap") or "bwrap", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    words += [f"--unshare-{kind}" for kind in ("net", "pid", "ipc", "uts", "cgroup-try")]
    words += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"] if user else ["--unshare-user"]
    words += ["--proc", "/proc", "--dev", "/dev"]
    for place in ("/tmp", "/dev/shm"):
        words += ["--perms", "1777", "--size", str(FILE_BYTES), "--tmpfs", place]
    words += ["--bind", str(folder), WORK, "--chdir", WORK]
    for place in dict.fromkeys((*SYSTEM, sys.base_prefix, sys.prefix)):
        for parent in reversed(Path(place).parents[:-1]):  # or bubblewrap makes them for root alone
            words += ["--dir", str(parent)]
        words += ["--ro-bind-try", place, place]
    words += ["--remount-ro", "/dev", "--remount-ro", "/", "--"]
    words += ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups", "--inh-caps=-all"] if user else []
    return [*words, "prlimit", f"--as={memory}", f"--nproc={processes}", f"--fsize={FILE_BYTES}", "--core=0", "--"]


def lend(folder: Path) -> int | None:
    """Give the folder to the user that programs will run as, if that is another."""
    if os.geteuid():
        return None
    user = 2**30 + int.from_bytes(os.urandom(3))
    os.chown(folder, user, -1)
    folder.chmod(0o755)  # bubblewrap enters it as a root without powers
    return user


@cache
def require_bubblewrap() -> None:
    if not shutil.which("bwrap"):
        raise UserError(f"A sandbox needs bubblewrap, on Linux: apt install bubblewrap. {OPT_OUT}")
    with work_folder() as folder:
        words = [*walled(folder, lend(folder), 2**30, 16), sys.executable, "-c", ""]
        trial = subprocess.run(words, env=environment(WORK), capture_output=True, text=True, timeout=60)
    if trial.returncode:
        raise UserError(
            f"bubblewrap cannot make a sandbox here: {trial.stderr.strip()}\n"
            f"The system or the container must allow new namespaces. {OPT_OUT}"
        )
