"""One attempt at a Harbor task: its files are prepared, commands run, and then its tests.

The tests, the solution and the folder for the reward are mounted only for the command that needs
them. No process outlives its command, so nothing that the agent started is there to see them.
"""

import json
import math
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from treadle.errors import LimitReached
from treadle.tasks.catalogues.harbor.dockerfile import CONTEXT, Image, Unsupported
from treadle.tasks.catalogues.harbor.folders import ARTIFACTS, TaskFolder
from treadle.tasks.sandbox import bwrap
from treadle.tasks.sandbox.limits import SandboxResult
from treadle.tasks.sandbox.mounting import MountingSandbox
from treadle.tasks.sandbox.sandbox import as_tool_output

TESTS = "/tests"
SOLUTION = "/solution"
VERIFIER_LOGS = "/logs/verifier"
# Where the agent's folders appear while its artifacts are copied for separate tests.
AGENT_FILES = "/.agent"
# Tasks write in these without a word in their Dockerfile.
USUAL_PLACES = ("/app", "/workspace", "/data", "/output", "/tmp", ARTIFACTS, "/logs/agent")
# Harbor's template asks a plug-in of pytest for a report, which nothing here reads.
REPORT_OPTION = re.compile(rb" --ctrf[ =]\S+")
COPY_ARTIFACT_SCRIPT = (
    f'[ ! -e "{AGENT_FILES}$0" ] || '
    f'{{ mkdir -p "$(dirname "$0")" && cp -RPT --preserve=mode "{AGENT_FILES}$0" "$0"; }}'
)
RUN_SCRIPT = 'chmod +x "$0" && "$0"'


class NoReward(Exception):
    """The tests left no reward that can be read."""


class _Container:
    """The folders that stand in for one container."""

    def __init__(
        self, sandbox: MountingSandbox, image: Image, places: Sequence[str], seconds: float
    ) -> None:
        self._sandbox = sandbox
        self._image = image
        self.mounts = {place: sandbox.new_folder() for place in _outermost(places)}
        # A home of its own keeps the agent's start-up files from separate tests.
        self.mounts[bwrap.WORK_FOLDER] = sandbox.new_folder()
        context = {CONTEXT: sandbox.new_folder(copy_of=image.context)}
        for step in image.steps:
            result = sandbox.run_with(
                ["/bin/sh", "-c", step.command],
                mounts=self.mounts | context,
                workdir=step.workdir,
                variables=step.variables,
                seconds=seconds,
            )
            if not result.ok:
                raise Unsupported(f"`{step.line:.80}` failed: {last_words(result)}")

    def run(
        self,
        command: Sequence[str],
        seconds: float,
        *,
        mounts: Mapping[str, Path] | None = None,
        variables: Mapping[str, str] | None = None,
        stdin: str = "",
    ) -> SandboxResult:
        """Run a program in the working directory, with further folders and variables."""
        expanded = {name: self._image.expand(text) for name, text in (variables or {}).items()}
        return self._sandbox.run_with(
            command,
            mounts={**self.mounts, **(mounts or {})},
            workdir=self._image.workdir,
            variables=self._image.variables | expanded,
            seconds=seconds,
            stdin=stdin,
        )


class Trial:
    """A task's files in a sandbox. `seconds` is the limit for each command, and for the tests."""

    def __init__(self, task: TaskFolder, sandbox: MountingSandbox, seconds: float) -> None:
        self._task = task
        self._sandbox = sandbox
        self._seconds = seconds
        for place in task.image.places:
            if any(_overlap(place, hidden) for hidden in (TESTS, SOLUTION, VERIFIER_LOGS)):
                raise Unsupported(f"its Dockerfile puts files in {place}, where the agent is")
        self._agent = self._container(task.image)
        self.test_output = ""

    def _container(self, image: Image) -> _Container:
        for place in image.places:
            if not bwrap.can_mount(place):
                raise Unsupported(f"its Dockerfile writes in {place}, which is read-only here")
        folders = [posixpath.dirname(artifact) for artifact in self._task.artifacts[1:]]
        optional = [place for place in (*USUAL_PLACES, *folders) if bwrap.can_mount(place)]
        places = [place for place in (*image.places, *optional) if place != "/logs"]
        return _Container(self._sandbox, image, places, self._seconds)

    def shell(self, command: str) -> str:
        """Run one of the agent's commands, and return what the model reads of it."""
        # The command goes in as input, because the length of an argument is limited.
        result = self._agent.run(["bash", "-c", 'eval "$(cat)"'], self._seconds, stdin=command)
        return as_tool_output(result)

    def solve(self) -> SandboxResult:
        """Run the task's own solution in the agent's place."""
        return self._agent.run(
            ["bash", "-c", RUN_SCRIPT, f"{SOLUTION}/solve.sh"],
            self._seconds,
            mounts={SOLUTION: self._sandbox.new_folder(copy_of=self._task.path / "solution")},
            variables=self._task.config.solution.env,
        )

    def verify(self) -> dict[str, float]:
        """Run the tests, and return the rewards that they wrote, by name."""
        container = self._container_for_tests()
        mounts = {TESTS: self._tests_folder(container), VERIFIER_LOGS: self._sandbox.new_folder()}
        verifier = self._task.config.verifier
        result = container.run(
            ["bash", "-c", RUN_SCRIPT, f"{TESTS}/test.sh"],
            min(self._seconds, verifier.timeout_sec),
            mounts=mounts,
            variables=verifier.env,
        )
        self.test_output = last_words(result)
        if result.limit:
            raise LimitReached(f"the tests were stopped at the {result.limit} limit")
        return _read_rewards(mounts[VERIFIER_LOGS], self.test_output)

    def _container_for_tests(self) -> _Container:
        if self._task.verifier_image is None:
            return self._agent
        container = self._container(self._task.verifier_image)
        agent_files = {AGENT_FILES + place: folder for place, folder in self._agent.mounts.items()}
        for artifact in self._task.artifacts:
            # One that cannot be copied is missing, and the tests judge that.
            command = ["/bin/sh", "-c", COPY_ARTIFACT_SCRIPT, artifact]
            container.run(command, self._seconds, mounts=agent_files)
        return container

    def _tests_folder(self, container: _Container) -> Path:
        """Return the tests as their own Dockerfile has laid them out, or else a copy of them."""
        folder = container.mounts.get(TESTS)
        if folder is None:
            folder = self._sandbox.new_folder(copy_of=self._task.path / "tests")
        script = folder / "test.sh"
        if script.is_file() and not script.is_symlink():
            script.chmod(0o755)
            script.write_bytes(REPORT_OPTION.sub(b"", script.read_bytes()))
        return folder


def last_words(result: SandboxResult) -> str:
    """Return the end of a program's output, on one line."""
    return " ".join(as_tool_output(result).split())[-200:]


def _overlap(first: str, second: str) -> bool:
    return Path(first).is_relative_to(second) or Path(second).is_relative_to(first)


def _outermost(places: Sequence[str]) -> list[str]:
    kept: list[str] = []
    for place in sorted(set(places), key=len):
        if not any(_overlap(place, other) for other in kept):
            kept.append(place)
    return kept


def _read_rewards(folder: Path, test_output: str) -> dict[str, float]:
    """Read `reward.json`, which holds numbers by name, or else the one number in `reward.txt`."""
    files = [folder / "reward.json", folder / "reward.txt"]
    # The tests may have run the agent's code, which could leave a link to anywhere.
    files = [file for file in files if not file.is_symlink() and file.is_file()]
    if not files:
        raise NoReward(f"the tests wrote no reward in {VERIFIER_LOGS}: {test_output}")
    text = files[0].read_text(encoding="utf-8", errors="replace")
    try:
        written = json.loads(text) if files[0].suffix == ".json" else {"reward": text}
        rewards = {name: float(value) for name, value in written.items()}
    except (ValueError, TypeError, AttributeError, OverflowError):
        rewards = {}
    if not rewards or not all(map(math.isfinite, rewards.values())):
        raise NoReward(f"the tests wrote {text!r:.80} in {files[0].name}, which is no reward")
    return rewards
