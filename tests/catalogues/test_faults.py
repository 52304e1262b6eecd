"""An environment that hangs, crashes or returns nonsense costs its episode only."""

from pathlib import Path

import pytest
from catalogues.playing import brief_run, outcomes, play_rows
from scripted import sampler

import treadle

pytestmark = pytest.mark.slow

# It breaks at its second step, in the way that the row's options name.
FAULTY = """
import os, signal, time

class Faulty:
    render_mode = None

    def reset(self, seed=None, options=None):
        self.fault = options
        self.steps = 0
        return "go", {}

    def step(self, action):
        self.steps += 1
        if self.steps == 1:
            return "again", 0.5, False, False, {}
        if self.fault == "hang":
            time.sleep(3600)
        if self.fault == "exit":
            os._exit(3)
        if self.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "raise":
            raise ValueError("it broke")
        if self.fault == "huge":
            return "x" * 2**25, 0, False, False, {}
        reward = {"nan": float("nan"), "text": "much"}.get(self.fault, 0.5)
        return "over", reward, True, False, {}

    def close(self):
        pass

def load():
    return Faulty()
"""
IN_OWN_PROCESS = """
import sys
from pathlib import Path
from treadle.tasks.catalogues.installing import Packages
from treadle.tasks.catalogues.own_process import OwnProcess
from treadle.tasks.environments import EnvResponse, run_episode

async def play(episode, row):
    process = OwnProcess(Path("faulty.py"), Packages("faulty", ()), python=sys.executable)
    async with process.episode() as remote:
        async def step(text):
            return EnvResponse(*(await remote.call("step", action=text))[:3])
        observation, _ = await remote.call("reset", options=row["options"])
        return await run_episode(episode, row, EnvResponse(observation), step, 0)
"""
OUTCOMES = {
    "none": 1,
    "hang": "timeout",
    "exit": "crash",
    "kill": "crash",
    "raise": "error",
    "huge": "huge_observation",
    "nan": "not_finite",
    "text": "not_a_number",
    "none again": 1,
}
IN_TASKS_PROCESS = {"task": "gymnasium", "task_options": {"env": "faulty.py:Faulty"}}


@pytest.fixture(autouse=True)
def _files():
    Path("faulty.py").write_text(FAULTY)
    Path("task.py").write_text(IN_OWN_PROCESS)


@pytest.mark.parametrize("task", [IN_TASKS_PROCESS, {"task": "task.py:play"}], ids=["in", "own"])
def test_each_fault_costs_one_of_the_episodes_that_share_a_process(task):
    rows = [{"options": fault} for fault in OUTCOMES]
    played = play_rows(sampler(lambda context: "move"), rows, timeout=5, **task)
    assert dict(zip(OUTCOMES, outcomes(played), strict=True)) == OUTCOMES
    assert "exited with status 3" in played[2].failure.detail
    assert "it broke" in played[4].failure.detail


def test_a_run_counts_each_cause_and_learns_from_the_rest(byte_model):
    faults = ["none", "exit", "nan", "huge", *(f"none {number}" for number in range(6))]
    changes = {"holdout": 0, "prompts_per_step": len(faults), "algorithm": "grpo"}
    settings = brief_run(byte_model, "task.py:play") | changes
    run = treadle.train(**settings, data=[{"options": fault} for fault in faults])
    step = run.metrics[-1]
    assert step["reward"] == 1
    for reason in ("crash", "not_finite", "huge_observation"):
        assert sum(line.get(f"excluded/{reason}", 0) for line in run.metrics) >= 2
        assert any(f"({reason})" in warning for warning in run.warnings)
