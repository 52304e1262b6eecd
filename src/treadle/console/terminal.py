"""Progress on standard error: a live panel in a terminal, plain lines anywhere else."""

import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from statistics import fmean
from typing import IO, Any, cast

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from treadle.console.summary import reward_keys, rows_scored
from treadle.console.text import count, duration, excerpt, figure, harmless, sparkline
from treadle.runtime.best import unscored_episodes
from treadle.runtime.episodes import EpisodeRecord
from treadle.runtime.groups import DROPPED_AS_STALE, Metrics
from treadle.runtime.redaction import redact

ENDLESS = 10**9  # steps, of a run that goes on until it is stopped


class _Output:
    """A stream whose loss does not end a run. Writing to a closed terminal or pipe raises, which would stop a save."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        with suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Terminal:
    def __init__(self) -> None:
        self._console = Console(file=cast("IO[str]", _Output(sys.stderr)), force_jupyter=False)
        self._warnings: list[str] = []
        self._copy_warning: Callable[[str], None] = self._warnings.append
        self._spinner = Spinner("dots")
        self._activity, self._stopping = "starting", False
        self._step = self._total = 0
        self._rewards: dict[int, float] = {}  # by step
        self._seconds: deque[float] = deque(maxlen=10)
        self._env_steps: deque[int] = deque(maxlen=10)
        self._lines: list[Text] = []
        self._next_news = 0.0
        self._live = Live(
            console=self._console, get_renderable=self._panel, refresh_per_second=4, transient=True
        )

    def __enter__(self) -> "Terminal":
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def say(self, message: str, style: str = "") -> None:
        self._console.print(Text(harmless(message), style), soft_wrap=not self._live.is_started)

    def warn(self, message: str) -> None:
        self.say(f"Warning: {message}", "yellow")
        self._copy_warning(redact(message))

    def copy_warnings(self, to: Callable[[str], None]) -> None:
        """Those so far, and all that follow."""
        for message in self._warnings:
            to(message)
        self._copy_warning = to

    def start(self, what: str, step: int, total: int, length: str) -> None:
        """`length` is the flag that the run's length was given by."""
        self._step, self._total = step, total
        if step >= total:
            self.say(
                f"The run has its {count(step, 'step')} already. Raise {length} to train further."
            )
        elif total == ENDLESS:
            self.say(f"Learning from step {step + 1} on: {what}")
        else:
            self.say(f"Training steps {step + 1} to {total}: {what}")

    def show_activity(self, activity: str) -> None:
        self._activity = activity

    def show_stopping(self) -> None:
        self._stopping = True  # called by a signal handler, which must not print

    def show_step(self, line: Metrics, records: list[EpisodeRecord]) -> None:
        self._step, is_control = line["step"], "env_steps" in line
        while self._rewards and next(reversed(self._rewards)) >= self._step:  # after a restart
            self._rewards.popitem()
        lead = "loss" if "loss" in line else "reward"
        value = (
            None if lead == "reward" and line.get("rollouts") == 0 else line[lead]
        )  # it would be an earlier step's
        if value is not None:
            self._rewards[self._step] = value
        self._seconds.append(line["step_seconds"])
        self._env_steps.append(line.get("env_steps", 0))
        if is_control and self._step < self._total and time.monotonic() < self._next_news:
            return  # its steps come too fast to read
        self._next_news = time.monotonic() + (0.2 if self._live.is_started else 2)
        details = self._control_details(line) if is_control else _language_details(line)
        metrics = "  ".join(filter(None, details))
        if not self._live.is_started:
            self.say(
                f"step {self._place}  {lead} {figure(value)}  {metrics}  {self._time_left()}".rstrip()
            )
            return
        ranked = sorted(
            (record for record in records if record.reward is not None), key=lambda r: r.reward or 0
        )
        self._lines = [
            Text.assemble(
                f"{lead} ",
                (figure(value), "bold"),
                "  ",
                (sparkline(list(self._rewards.values())), "cyan"),
            ),
        ]
        if ranked and not is_control:
            self._lines += [
                _answer("best  ", ranked[-1], "green"),
                _answer("worst ", ranked[0], "red"),
            ]
        self._lines.append(Text(metrics, "dim"))

    def _control_details(self, line: Metrics) -> list[str]:
        if not line["env_steps"]:
            value = f"value {figure(line['value'])}" if "value" in line else ""
            return [value, f"gradient {line['grad_norm']:.2f}", f"{line['updates']:,} updates"]
        recent, seconds = (
            self._env_steps[-1] - self._env_steps[0],
            sum(self._seconds) - self._seconds[0],
        )
        counts = ("guided_steps", "overridden", "late_actions")
        return [
            f"gradient {line['grad_norm']:.2f}",
            *_lag(line),
            f"imitation loss {line['imitation_loss']:.2f}" if "imitation_loss" in line else "",
            "guide alone" if line.get("guided_steps", 0) is None else "",
            *(f"{key.replace('_', ' ')} {line[key]}" for key in counts if line.get(key)),
            f"{line['env_steps']:,} environment steps"
            + (f", {recent / seconds:,.0f} a second" if recent > 0 else ""),
        ]

    def show_evaluation(self, step: int, metrics: Metrics) -> None:
        scores = "  ".join(
            f"{label} {figure(metrics[key])}" for key, label in reward_keys(metrics).items()
        )
        data = (
            f"  (the data's {figure(metrics['eval_data_reward'])})"
            if "eval_data_reward" in metrics
            else ""
        )
        unscored = unscored_episodes(metrics)
        excluded = (
            f"  ({count(unscored, 'episode')} excluded, and counted as the lowest score)"
            if unscored
            else ""
        )
        self.say(f"{rows_scored(metrics)}, step {step}: {scores}{data}{excluded}")

    @property
    def _place(self) -> str:
        return str(self._step) if self._total == ENDLESS else f"{self._step}/{self._total}"

    def _time_left(self) -> str:
        if not self._seconds or self._step >= self._total or self._total == ENDLESS:
            return ""
        return f"{duration(fmean(self._seconds) * (self._total - self._step))} left"

    def _panel(self) -> RenderableType:
        header = Table.grid(padding=(0, 1))
        activity = Text(
            self._activity + ("; stopping (Ctrl-C again quits unsaved)" if self._stopping else ""),
            "dim",
        )
        bar = (ProgressBar(self._total, self._step, width=24), self._place, self._time_left())
        header.add_row(self._spinner, *(bar if self._total else ()), activity)
        lines = Table.grid()
        lines.add_column(no_wrap=True, overflow="ellipsis")
        for line in self._lines:
            lines.add_row(line)
        return Group(header, lines)


def _language_details(line: Metrics) -> list[str]:
    return [
        f"gradient {line['grad_norm']:.2f}",
        f"informative {line['informative_groups']:.0%}"
        if line.get("informative_groups") is not None
        else "",
        f"calls {line['calls']:.1f}" if "calls" in line else "",
        f"held out {figure(line['candidate_reward'])}" if "promoted" in line else "",
        "not promoted" if line.get("promoted") == 0 else "",
        f"tokens {line['completion_tokens']:.1f}",
        f"supervised, loss {line['supervised_loss']:.2f}" if "supervised_loss" in line else "",
        f"value loss {line['value_loss']:.3f}" if "value_loss" in line else "",
        f"KL {line['kl']:.3f}" if "kl" in line else "",
        *(f"{key} {line[key]}" for key in ("hinted", "replayed", "foreign") if key in line),
        f"groups filtered {line['dropped/filtered']}" if "dropped/filtered" in line else "",
        f"excluded {line['excluded']}" if line["excluded"] else "",
        *_lag(line),
        f"{line['step_seconds']:.1f} s",
    ]


def _lag(line: Metrics) -> list[str]:
    return [
        f"staleness {line['staleness_max']}" if line["staleness_max"] else "",
        f"dropped as stale {line[DROPPED_AS_STALE]}" if DROPPED_AS_STALE in line else "",
    ]


def _answer(label: str, record: EpisodeRecord, colour: str) -> Text:
    return Text.assemble(
        f"{label} ", (figure(record.reward), colour), "  ", excerpt(record.completion, 200)
    )
