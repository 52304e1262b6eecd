"""A catalogue's own environment, and the processes that run in it."""

import asyncio
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from treadle.errors import UserError
from treadle.tasks.catalogues import installing
from treadle.tasks.catalogues.installing import Packages, interpreter
from treadle.tasks.catalogues.own_process import OwnProcess, stop_servers

pytestmark = pytest.mark.slow

SCRIPT = """
import importlib.util, os, subprocess, sys, time

class Probe:
    calls = 0

    def about(self):
        self.calls += 1
        return {"server": os.getppid(), "calls": self.calls, "variables": list(os.environ)}

    def has(self, module):
        return importlib.util.find_spec(module) is not None

    async def start_program(self, apart):
        program = subprocess.Popen(["sleep", "3600"], start_new_session=apart)
        return [os.getpid(), program.pid]

    def hang(self):
        time.sleep(3600)

def load(refusal=None):
    if refusal:
        sys.exit(refusal)
    return Probe()
"""
NOTHING = Packages("probe", ())


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.setenv(installing.FOLDER_VARIABLE, str(tmp_path / "my environments"))
    (tmp_path / "probe.py").write_text(SCRIPT)
    yield tmp_path / "probe.py"
    stop_servers()


def wait_until_gone(process_ids):
    def is_running(process_id):
        try:
            return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(is_running, process_ids)):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def wheel_that_wants_torch():
    path = Path("tiny-1.0-py3-none-any.whl").absolute()
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("tiny.py", "")
        metadata = "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\nRequires-Dist: torch\n"
        wheel.writestr("tiny-1.0.dist-info/METADATA", metadata)
        tags = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        wheel.writestr("tiny-1.0.dist-info/WHEEL", tags)
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    return str(path)


def test_an_environment_is_made_once_without_torch_and_again_if_it_is_half_made(
    script, capsys, monkeypatch
):
    monkeypatch.setenv("UV_OFFLINE", "1")
    packages = Packages("tiny", (wheel_that_wants_torch(),), python=sys.executable)
    with ThreadPoolExecutor() as threads:
        (python,) = set(threads.map(interpreter, [packages] * 3))
    assert capsys.readouterr().err.count("Installing") == 1
    process = OwnProcess(script, packages)
    found = [process.ask("has", module=name) for name in ("tiny", "torch", "treadle")]
    assert found == [True, False, False]

    folder = python.parents[1]
    (folder / installing.COMPLETE).unlink()
    (folder / "left over").touch()
    assert interpreter(packages) == python
    assert not (folder / "left over").exists()

    missing = Packages("missing", ("./missing-1.0-py3-none-any.whl",), python=sys.executable)
    with pytest.raises(UserError, match=r"task_options\.python"):
        interpreter(missing)
    assert not [path for path in folder.parent.glob("missing-*") if path.is_dir()]


def test_calls_share_a_server_but_no_state_and_a_dead_server_is_replaced(script, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    monkeypatch.setenv("NEEDED", "yes")
    process = OwnProcess(script, NOTHING, python=sys.executable, variables=["NEEDED"])
    first = process.ask("about")
    assert process.ask("about") == first
    assert "NEEDED" in first["variables"]
    assert "OPENAI_API_KEY" not in first["variables"]

    psutil.Process(first["server"]).kill()
    wait_until_gone([first["server"]])
    assert process.ask("about")["server"] != first["server"]


def test_a_script_that_cannot_load_says_why(script):
    refusing = OwnProcess(script, NOTHING, python=sys.executable, arguments={"refusal": "Not so."})
    with pytest.raises(UserError, match=r"^Not so\.$"):
        refusing.ask("about")
    with pytest.raises(UserError, match="no program"):
        OwnProcess(script, NOTHING, python="nowhere/python").ask("about")
    with pytest.raises(UserError, match="must be Python"):
        OwnProcess(script, NOTHING, python="false").ask("about")


def test_a_cancelled_episode_leaves_no_process(script):
    started = []

    async def play():
        async with OwnProcess(script, NOTHING, python=sys.executable).episode() as remote:
            for apart in (False, True):
                started.extend(await remote.call("start_program", apart=apart))
            asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
            await remote.call("hang")

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(play())
    assert len(started) == 4
    wait_until_gone(started)


def test_a_killed_trainer_leaves_no_process(script):
    program = f"""
import asyncio, pathlib, sys
from treadle.tasks.catalogues.installing import Packages
from treadle.tasks.catalogues.own_process import OwnProcess

async def play():
    process = OwnProcess(pathlib.Path({str(script)!r}), Packages("p", ()), python=sys.executable)
    async with process.episode() as remote:
        await remote.call("start_program", apart=False)
        print("started", flush=True)
        await remote.call("hang")

asyncio.run(play())
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as trainer:
        assert trainer.stdout.readline() == b"started\n"
        descendants = psutil.Process(trainer.pid).children(recursive=True)
        trainer.kill()
    assert len(descendants) >= 3
    wait_until_gone([process.pid for process in descendants])
