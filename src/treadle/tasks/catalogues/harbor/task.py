"""The task `harbor:FOLDER`: the model works with a shell, and the task's own tests score it."""

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.errors import EpisodeFailed, LimitReached, UserError
from treadle.tasks.catalogues.harbor.dockerfile import Unsupported
from treadle.tasks.catalogues.harbor.folders import TaskFolder, read_task
from treadle.tasks.catalogues.harbor.trial import NoReward, Trial, last_words
from treadle.tasks.data.rows import Row
from treadle.tasks.episode import Episode
from treadle.tasks.sandbox import bwrap
from treadle.tasks.sandbox.limits import MAX_SLOWDOWN
from treadle.tasks.sandbox.mounting import MountingSandbox

DEFAULT_SECONDS = 50
DEFAULT_MEMORY_MB = 4096
MAX_TASKS_NAMED = 20
SIGNS_OF_A_TASK = ("instruction.md", "tests/test.sh")


async def play(
    episode: Episode,
    row: Row,
    *,
    name: str,
    seconds: float = DEFAULT_SECONDS,
    check_solutions: bool = True,
) -> dict[str, float]:
    """Play the task that the row names. A command, and the tests, may take `seconds` each."""
    try:
        task = read_task(_folder_of(name, row["task"]))
        with _sandbox_for(task) as sandbox:
            trial = await asyncio.to_thread(Trial, task, sandbox, seconds)
            await _let_the_model_work(
                episode, row.get("prompt") or task.instruction, trial, seconds
            )
            rewards = await asyncio.to_thread(_rewards_of_work, trial, task, seconds)
    except Unsupported as problem:
        raise EpisodeFailed("unsupported", f"{row['task']}: {problem}") from None
    except NoReward as problem:
        raise EpisodeFailed("no_reward", f"{row['task']}: {problem}") from None
    episode.log(test_output=trial.test_output)
    parts = {key: value for key, value in rewards.items() if key != "reward"}
    return parts | {"score": _main_reward(rewards)}


async def _let_the_model_work(episode: Episode, prompt: Any, trial: Trial, seconds: float) -> None:
    one_at_a_time = asyncio.Lock()

    async def shell(command: str) -> str:
        """Run a bash command, and return what it prints. Files are kept between calls."""
        async with one_at_a_time:
            return await asyncio.to_thread(trial.shell, command)

    try:
        # The sandbox ends a command. One that the loop gave up on would run beside the tests.
        await episode.run(prompt, [shell], tool_timeout=seconds * MAX_SLOWDOWN)
    except LimitReached as limit:
        # What has been done so far may pass the tests.
        episode.log(limit_reached=1, limit=str(limit))


def _rewards_of_work(trial: Trial, task: TaskFolder, seconds: float) -> dict[str, float]:
    """Run the tests. If only the model's work keeps them from giving a reward, that is scored.

    Otherwise a model could get out of a bad score by wrecking its folder.
    """
    try:
        return trial.verify()
    except NoReward as problem:
        with _sandbox_for(task) as sandbox:
            # This raises too if the fault is the task's.
            Trial(task, sandbox, seconds).verify()
        raise LimitReached(f"after the model's work, {problem}") from None


def _main_reward(rewards: dict[str, float]) -> float:
    return rewards.get("reward", sum(rewards.values()) / len(rewards))


@contextmanager
def _sandbox_for(task: TaskFolder) -> Iterator[MountingSandbox]:
    # The sandbox limits address space, of which programs need more than of memory.
    memory_mb = max(task.config.environment.memory_mb or 0, DEFAULT_MEMORY_MB)
    with MountingSandbox(memory_mb=memory_mb) as sandbox:
        yield sandbox


def check(name: str, options: dict[str, Any]) -> None:
    """Refuse a folder without tasks, and a machine without a sandbox."""
    _task_folders(name)
    seconds = options.get("seconds", DEFAULT_SECONDS)
    if not seconds > 0:
        raise UserError(f"task_options.seconds must be a number above 0, not {seconds!r}.")
    bwrap.require_bubblewrap("Harbor's tasks never run without one.")


def rows(name: str, options: dict[str, Any], count: int | None, held_out: bool) -> list[dict]:
    """Return a row for each task that works here, and say which were left out and why."""
    check(name, options)
    kept: list[dict] = []
    problems = []
    for task_name, folder in _task_folders(name).items():
        if len(kept) == count:
            break
        try:
            task = read_task(folder)
            _try_out(task, options)
        except (Unsupported, NoReward, LimitReached, OSError) as problem:
            problems.append(f"  {task_name}: {problem}")
        else:
            kept.append({"task": task_name, "prompt": task.instruction})

    listing = "\n".join(problems[:MAX_TASKS_NAMED])
    if len(problems) > MAX_TASKS_NAMED:
        listing += f"\n  and {len(problems) - MAX_TASKS_NAMED} more"
    if not kept:
        raise UserError(
            f"No task of {name} can run in the sandbox, which has this machine's programs, "
            f"no image and no network:\n{listing}"
        )
    if problems:
        total = len(kept) + len(problems)
        print(f"Left out {len(problems)} of {total} tasks in {name}:\n{listing}", file=sys.stderr)
    return kept


def _try_out(task: TaskFolder, options: dict[str, Any]) -> None:
    """Raise unless the tests tell the solution from doing nothing.

    Otherwise a program that this machine lacks would give every episode a zero.
    """
    uses_solution = task.has_solution and options.get("check_solutions", True)
    if task.skipped and not task.has_solution:
        raise Unsupported(
            f"it needs `{task.skipped[0]:.80}`, and has no solution to show that it works without"
        )
    seconds = options.get("seconds", DEFAULT_SECONDS)
    with _sandbox_for(task) as sandbox:
        untouched = _main_reward(Trial(task, sandbox, seconds).verify())
        if not uses_solution:
            return
        trial = Trial(task, sandbox, seconds)
        solving = trial.solve()
        solved = _main_reward(trial.verify())
    if solved > untouched:
        return
    problem = f"its solution scores {solved:g} here, and doing nothing {untouched:g}"
    if task.skipped:
        problem += f", without `{task.skipped[0]:.80}`"
    raise Unsupported(f"{problem}: {trial.test_output if solving.ok else last_words(solving)}")


def _task_folders(name: str) -> dict[str, Path]:
    """Find the tasks by their names: the folder itself, or those one or two levels below it."""
    root = Path(name)
    if not root.is_dir():
        raise UserError(f"task: there is no folder {name}. Check the path.")
    # Harbor's downloads put each task in a further folder.
    folders = _tasks_in(root, levels=2)
    if not folders:
        raise UserError(f"task: neither {name} nor a folder in it has a task.toml. Check the path.")
    if folders == [root]:
        return {root.resolve().name: root}
    return {folder.relative_to(root).as_posix(): folder for folder in folders}


def _tasks_in(folder: Path, levels: int) -> list[Path]:
    """Also return a folder that has only some of a task's files, so that it is named as faulty."""
    if (folder / "task.toml").exists():
        return [folder]
    tasks = []
    if levels:
        for child in sorted(folder.glob("*/")):
            tasks += _tasks_in(child, levels - 1)
    if not tasks and any((folder / file).exists() for file in SIGNS_OF_A_TASK):
        return [folder]
    return tasks


def _folder_of(name: str, task_name: str) -> Path:
    root = Path(name)
    if (root / "task.toml").exists():
        return root
    folder = root / task_name
    if ".." in folder.relative_to(root).parts or not folder.is_dir():
        raise Unsupported(f"there is no such task in {name}")
    return folder
