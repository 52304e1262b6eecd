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

import treadle
from treadle.config.recipe import LanguageRecipe
from treadle.domains.language.build import LoadedModel, ModelPlan
from treadle.lm.engine.requests import Request
from treadle.lm.model.hardware import Hardware
from treadle.lm.settings import ModelSettings
from treadle.runtime.weights import Weights
from treadle.tasks.chat import ChatRequest

WORKLOADS = {
    "orders": {"prompts_per_step": 8, "max_tokens": 12},
    "long": {"prompts_per_step": 4, "max_tokens": 128},
}
# Spares a peer the page faults of glibc's default. Treadle sets the same for itself.
TUNED_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "20000000000"}
DTYPE = str(Hardware.choose(ModelSettings()).dtype).removeprefix(
    "torch."
)  # what is fast here, for every side


def add_workloads(parser):
    for name in WORKLOADS:
        parser.add_argument(
            f"--{name}", metavar="JSONL", help="rows with `prompt` (messages) and `answer`"
        )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")


def chosen_workloads(arguments):
    """Names and settings. The tiny learning rate keeps the lengths put."""
    common = {"model": arguments.model, "group_size": 8, "lr": 1e-6, "dtype": DTYPE}
    given = {name: getattr(arguments, name) for name in WORKLOADS}
    return {name: common | WORKLOADS[name] | {"data": data} for name, data in given.items() if data}


def run(command, environment):
    """A command's output, and its peak memory in GB: its own high-water mark plus its children's."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, env=os.environ | environment)
        children = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.NoSuchProcess):
                family = psutil.Process(process.pid).children(recursive=True)
                children = max(children, sum(child.memory_info().rss for child in family))
            time.sleep(1)
        process.returncode = os.waitstatus_to_exitcode(ended[1])
        if process.returncode:
            sys.exit(f"{command[0]} failed with status {process.returncode}")
        output.seek(0)
        return output.read(), (
            ended[2].ru_maxrss * (1 if sys.platform == "darwin" else 1024) + children
        ) / 1e9


def run_peer(python, script, settings):
    """A script beside this one, in the peer's own environment. Its result is its last line of JSON."""
    output, peak = run(
        [python, Path(__file__).with_name(script), json.dumps(settings)], TUNED_ALLOCATOR
    )
    return json.loads([line for line in output.splitlines() if line.startswith('{"')][-1]) | {
        "peak_gb": peak
    }


def train(settings):
    """Through the command line. Its metrics, and its peak memory in GB."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    with tempfile.TemporaryDirectory() as out:
        _, peak = run([sys.executable, "-m", "treadle", "train", f"--out={out}", *flags], {})
        return treadle.Run(Path(out)).metrics, peak


class Engine:
    """The built-in engine as a run builds it, and a workload's requests."""

    def __init__(self, settings):
        self._recipe = LanguageRecipe(**settings)
        self._policy = ModelPlan(self._recipe, {}, print)
        loaded, weights = (
            LoadedModel(self._policy, 0, print, ExitStack()),
            Weights(self._policy.hardware.dtype),
        )
        sampler = loaded.sampler(weights)
        weights.publish(0, dict(loaded.model.named_parameters()))
        sampler.refresh_weights()
        self._engine = sampler.engine
        self._prompts = [
            json.loads(line)["prompt"] for line in Path(settings["data"]).read_text().splitlines()
        ]

    def sample(self, step):
        """That step's completions. Returns their number of tokens."""
        recipe, generations = self._recipe, []
        for row in range(step * recipe.prompts_per_step, (step + 1) * recipe.prompts_per_step):
            context = self._policy.renderer.render(ChatRequest(self._prompts[row])).tokens
            requests = [
                Request(context, recipe.max_tokens, f"{row}/{member}")
                for member in range(recipe.group_size)
            ]
            generations += map(self._engine.generate, requests)
        while self._engine.busy:
            self._engine.step()
        return sum(len(generation.tokens) for generation in generations)
