"""What the language benchmarks share."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import torch
from fixed_settings import GRPO, as_flags

import treadle
from treadle.config.recipe import LanguageRecipe
from treadle.domains.language.build import ModelPlan, RunSetup
from treadle.lm.engine.requests import Request
from treadle.lm.model.hardware import has_bfloat16
from treadle.runtime.system.machine import ProcessRole
from treadle.runtime.weights import Weights
from treadle.tasks.chat import ChatRequest

WORKLOADS = {
    "orders": {"prompts_per_step": 8, "max_tokens": 12},
    "long": {"prompts_per_step": 4, "max_tokens": 128},
}
# Spares a peer the page faults of glibc's default. Treadle sets the same for itself.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}
# By default, every side computes in the dtype that is fast on this machine.
DTYPE = "bfloat16" if has_bfloat16(torch.device("cpu")) else "float32"


def add_workloads(parser):
    for name in WORKLOADS:
        parser.add_argument(
            f"--{name}", metavar="JSONL", help="rows with `prompt` (messages) and `answer`"
        )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default=DTYPE)


def chosen_workloads(arguments):
    """Return each workload's settings. The tiny learning rate keeps the replies' lengths steady."""
    common = GRPO | {"model": arguments.model, "group_size": 8, "lr": 1e-6}
    common["dtype"] = arguments.dtype
    given = {name: getattr(arguments, name) for name in WORKLOADS}
    return {name: common | WORKLOADS[name] | {"data": data} for name, data in given.items() if data}


def run(command, environment):
    """Return a command's output, and its peak memory in GB, with that of its children."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, env=os.environ | environment)
        children_bytes = 0
        while True:
            ended_pid, status, usage = os.wait4(process.pid, os.WNOHANG)
            if ended_pid:
                break
            with suppress(psutil.NoSuchProcess):
                children = psutil.Process(process.pid).children(recursive=True)
                resident = sum(child.memory_info().rss for child in children)
                children_bytes = max(children_bytes, resident)
            time.sleep(1)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"{command[0]} failed with status {process.returncode}")

        # macOS counts the peak in bytes, and Linux in kilobytes.
        unit = 1 if sys.platform == "darwin" else 1024
        output.seek(0)
        return output.read(), (usage.ru_maxrss * unit + children_bytes) / 1e9


def run_peer(python, script, settings):
    """Run a script from this folder in a peer's environment, and return its last line of JSON."""
    command = [python, Path(__file__).with_name(script), json.dumps(settings)]
    output, peak = run(command, TUNED_ALLOCATOR)
    json_lines = [line for line in output.splitlines() if line.startswith('{"')]
    return json.loads(json_lines[-1]) | {"peak_gb": peak}


def train(settings):
    """Train through the command line, and return the metrics and the peak memory in GB."""
    flags = as_flags(settings)
    with tempfile.TemporaryDirectory() as out:
        _, peak = run([sys.executable, "-m", "treadle", "train", f"--out={out}", *flags], {})
        return treadle.Run(Path(out)).metrics, peak


class Engine:
    """The built-in engine as a run builds it, and a workload's requests."""

    def __init__(self, settings):
        self._recipe = LanguageRecipe(**settings)
        self._plan = ModelPlan(self._recipe, {}, print)
        loaded = self._plan.load(ProcessRole(), RunSetup(), print, ExitStack())
        weights = Weights(loaded.dtype)
        sampler = loaded.build_sampler(weights)
        weights.publish(0, dict(loaded.model.named_parameters()))
        sampler.refresh_weights()
        self._engine = sampler.engine
        lines = Path(settings["data"]).read_text().splitlines()
        self._prompts = [json.loads(line)["prompt"] for line in lines]

    def context(self, row):
        """Return the tokens of a row's prompt."""
        return self._plan.renderer.render(ChatRequest(self._prompts[row])).tokens

    def sample(self, step):
        """Sample that step's completions, and return their number of tokens."""
        recipe = self._recipe
        generations = []
        for row in range(step * recipe.prompts_per_step, (step + 1) * recipe.prompts_per_step):
            context = self.context(row)
            for episode in range(recipe.group_size):
                request = Request(context, recipe.max_tokens, f"{row}/{episode}")
                generations.append(self._engine.generate(request))
        while self._engine.busy:
            self._engine.step()
        return sum(len(generation.tokens) for generation in generations)
