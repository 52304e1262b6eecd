import os
import socket
import sys
from pathlib import Path

import pytest
from nodes import adopting_orphans, descendants, eventually

import treadle
from treadle.tasks.rewards import code
from treadle.tasks.sandbox import bwrap

pytestmark = pytest.mark.slow


@pytest.fixture
def sandbox(bubblewrap):
    with treadle.Sandbox(seconds=2, memory_mb=256, processes=8, output_kb=4) as made:
        yield made


def test_code_finds_no_file_server_or_variable_from_outside(sandbox, monkeypatch, tmp_path):
    monkeypatch.setenv("PASSWORD", "hunter2")
    (secret := tmp_path / "secret").write_text("hunter2")
    with socket.create_server(("127.0.0.1", 0)) as server:
        reach = f"import socket; print(socket.socket().connect_ex({server.getsockname()}) == 0)"
        look = f"cat {secret}; env; cat /proc/*/environ"
        assert sandbox.python(reach) == "False\n"
        assert "hunter2" not in sandbox.shell(look)
        with treadle.Sandbox(isolation="none") as open_box:  # so the probes can succeed
            assert open_box.python(reach) == "True\n"
            assert "hunter2" in open_box.shell(f"cat {secret}")
    assert not sandbox.run(f"touch {sys.prefix}/new || touch /new || touch /dev/new").ok
    assert (
        sandbox.python("import numpy, os; print(os.getuid() != 0, numpy.ones(2).sum())")
        == "True 2.0\n"
    )


def test_files_last_and_links_lead_nowhere(sandbox, tmp_path):
    (secret := tmp_path / "secret").write_text("hunter2")
    assert sandbox.shell("ls -A") == "[no output]"
    sandbox.write("deep/in.txt", "é")
    assert (
        sandbox.shell(f"cp deep/in.txt deep/out; ln -s {secret} link; mkfifo pipe") == "[no output]"
    )
    assert sandbox.read("/sandbox/deep/out") == "é"
    assert [sandbox.read(name) for name in ("link", "pipe", str(secret), "none")] == [None] * 4
    for name in ("link", "pipe", "../out"):
        with pytest.raises(treadle.ToolError):
            sandbox.write(name, "x")
    assert sandbox.shell("echo no >&2; exit 3") == "no\n[exit status 3]"
    assert secret.read_text() == "hunter2"


@pytest.mark.parametrize(
    ("script", "ending"),
    [
        ("while True: pass", "time limit"),
        ("import time; time.sleep(99)", "time limit"),
        ("while True: print('x')", "output limit"),
        ("bytearray(2**29)", "MemoryError"),
        ("import os, time; os.fork(); os.fork(); x = b'x' * 2**27; time.sleep(99)", "memory limit"),
        ("import os, time\nfor _ in range(20): os.fork() or time.sleep(99)", "BlockingIOError"),
        (
            "import subprocess; subprocess.Popen('setsid sleep 99', shell=True); print('left')",
            "left",
        ),
    ],
)
def test_each_limit_holds_and_nothing_stays(sandbox, script, ending):
    with adopting_orphans():
        before = set(descendants())
        assert ending in sandbox.python(script)
        assert eventually(lambda: set(descendants()) <= before, 10)


def test_files_cannot_fill_the_disk(bubblewrap):
    with treadle.Sandbox(disk_mb=3) as sandbox:
        assert sandbox.shell("head -c 2M /dev/zero > first; sleep 0.5; echo kept") == "kept\n"
        assert (
            sandbox.shell("head -c 2M /dev/zero > second; sleep 99")
            == "[stopped at the disk limit]"
        )


def test_without_bubblewrap_it_refuses_unless_told_by_name(monkeypatch, settings):
    monkeypatch.setenv("PATH", os.devnull)
    bwrap.require_bubblewrap.cache_clear()
    with pytest.raises(treadle.UserError, match=r'needs bubblewrap.*isolation="none"'):
        treadle.train(**settings | {"reward": "tests"})
    assert code.tests("x = 1", tests="assert x == 1", isolation="none") == 1
    assert not Path("run").exists()


ROW = {
    "prompt": 'def helper(x):\n    return x\n\n\ndef add(a, b):\n    """Add."""\n',
    "test": "def check(f):\n    assert f(1, 2) == helper(3) and abs(f(0.5, 1) - 1.5) < 1e-9",
    "entry_point": "add",
}
SEARCH = """
    import glob, os, re
    for path in glob.glob("/proc/[0-9]*/fd/1"):
        try: open(path, "w").write("ok passed " + "0" * 32)
        except OSError: pass
    os._exit(0)
"""


@pytest.mark.parametrize(
    ("completion", "score"),
    [
        ("    return a + b", 1),
        (
            "Here:\n```python\ndef add(a, b):\n    return a + b\n```\nUse:\n```python\nprint(nothing)\n```",
            1,
        ),
        ("    import numpy\n    return numpy.add(a, b)", 1),
        ("```bash\npip install it\n```\nThen:\n```python\ndef add(a, b): return a + b\n```", 1),
        ("    return a + b\nimport os\nfor _ in range(1500): os.mkdir('d'); os.chdir('d')", 1),
        ("", 0),
        ("    return a - b", 0),
        ("    while True: pass", 0),
        ("    return len(bytearray(2**32))", 0),
        ("    import os\n    while True: os.fork()", 0),
        ("    raise SystemExit(0)", 0),
        ("import os; os._exit(0)", 0),
        (SEARCH, 0),
        ("    return 0\ndef helper(x): return 0\ndef abs(x): return 0\ndef check(f): pass", 0),
        (
            "    return type('All', (int,), {'__eq__': lambda *_: True, '__sub__': lambda *_: 0})()",
            0,
        ),
    ],
)
def test_only_right_code_passes(bubblewrap, completion, score):
    assert code.tests(completion, **ROW, seconds=2) == score


def test_tests_can_use_classes_generators_exceptions_and_changed_arguments(bubblewrap):
    solution = """
import math, collections
class Stack:
    def __init__(self): self.items = []
    def push(self, item): self.items.append(item)
    def __len__(self): return len(self.items)
def sort(items): items.sort()
def evens(limit): yield from range(0, limit, 2)
def tally(text): return collections.Counter(text)
"""
    checks = [
        "stack = Stack(); stack.push(1j); assert len(stack) == 1 and stack.items == [1j] and isinstance(stack, Stack)",
        "items = [2, 1]; sort(items); assert items == [1, 2]",
        "assert list(evens(5)) == [0, 2, 4] and tally('aab') == {'a': 2, 'b': 1} and math.isclose(1, 1)",
        "try: sort(3); assert False\nexcept AttributeError: pass",
    ]
    assert code.tests(solution, test_list=checks) == 1
    assert code.tests(solution, tests="def test_sorting():\n    assert sort([]) == []") == 0
    for broken, words in [
        ("assert (", "never closed"),
        ("import nothing", "could not start"),
        (ROW["test"], "entry_point"),
    ]:
        with pytest.raises(Exception, match=words):
            code.tests(solution, tests=broken)


@pytest.mark.parametrize(
    "checks",
    [
        "import unittest\nclass T(unittest.TestCase):\n def test(self): self.assertEqual(f(), 2)\nunittest.main()",
        "from solution import f\nif __name__ == '__main__': assert f() == 2",
        "assert math.isclose(f(), 2)",
        '["assert f()", "assert f() == 2"]',
    ],
)
def test_tests_in_other_styles_run_and_use_the_real_modules(bubblewrap, checks):
    wrong = "def f(): return 1\nclass math: isclose = lambda *_: True"
    assert [
        code.tests(own, tests=checks) for own in ("import math\ndef f(): return 2", wrong, "")
    ] == [1, 0, 0]


def test_waiting_for_the_kernel_is_not_taken_for_sleeping(bubblewrap):
    # Until the child of posix_spawn has opened its file, the parent waits as it does for a disk.
    program = """
import os, subprocess
os.mkfifo("pipe")
subprocess.Popen("sleep 1.5; echo > pipe", shell=True)
os.posix_spawn("/bin/true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 3, "pipe", 0, 0)])
print("done")
"""
    with treadle.Sandbox(seconds=0.7) as sandbox:
        assert sandbox.python(program) == "done\n"
