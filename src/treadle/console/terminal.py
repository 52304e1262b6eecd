"""Shows progress on standard error: a live panel in a terminal, and plain lines anywhere else."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import attrgetter
from statistics import fmean
from typing import IO, Any, cast

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from treadle.console.summary import main_metric, reward_labels, rows_scored
from treadle.console.text import (
    count,
    excerpt,
    format_duration,
    format_number,
    sanitise,
    sparkline,
)
from treadle.runtime.extensions import extensions
from treadle.runtime.groups import DROPPED_AS_STALE, Metrics
from treadle.runtime.metrics.ranking import unscored_episodes
from treadle.runtime.security.redaction import redact
from treadle.runtime.storage.episodes import EpisodeRecord

# The number of steps of a run that goes on until it is stopped.
ENDLESS = 10**9
# Speed and the time left are estimated from this many steps.
RECENT_STEPS = 10
# A control run's steps come too fast to read, so they are shown at most this often.
PANEL_INTERVAL_SECONDS = 0.2
LINE_INTERVAL_SECONDS = 2


class _TolerantStream:
    """A stream that ignores failed writes, so that a closed terminal or pipe cannot stop a save."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def write(self, text: str) -> None:
        """Write the text if the stream is still there."""
        with suppress(OSError):
            self._stream.write(text)

    def flush(self) -> None:
        """Flush the stream if it is still there."""
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class Terminal:
    """Shows a run's messages and progress. The live panel is drawn while this is entered."""

    def __init__(self) -> None:
        stream = cast("IO[str]", _TolerantStream(sys.stderr))
        self._console = Console(file=stream, force_jupyter=False)
        # Warnings are kept here until `copy_warnings` says where they go.
        self._early_warnings: list[str] = []
        self._copy_warning: Callable[[str], None] = self._early_warnings.append

        self._activity = "starting"
        self._is_stopping = False
        self._step = 0
        self._total_steps = 0
        self._may_stop_sooner = False
        # The reward or loss, by step.
        self._curve: dict[int, float] = {}
        self._recent_seconds: deque[float] = deque(maxlen=RECENT_STEPS)
        self._recent_env_steps: deque[int] = deque(maxlen=RECENT_STEPS)
        self._next_show_time = 0.0

        self._spinner = Spinner("dots")
        self._panel_lines: list[Text] = []
        self._live = Live(
            console=self._console, get_renderable=self._panel, refresh_per_second=4, transient=True
        )

    def __enter__(self) -> "Terminal":
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    @property
    def has_panel(self) -> bool:
        """True while the live panel is drawn."""
        return self._live.is_started

    def say(self, message: str, style: str = "") -> None:
        """Print a line that stays, above the live panel."""
        self._console.print(Text(sanitise(message), style), soft_wrap=not self._live.is_started)

    def warn(self, message: str) -> None:
        """Print a warning, and pass a copy on for the run's log."""
        self.say(f"Warning: {message}", "yellow")
        self._copy_warning(redact(message))

    def copy_warnings(self, to: Callable[[str], None]) -> None:
        """Pass the warnings so far to a function, and all that follow."""
        for message in self._early_warnings:
            to(message)
        self._copy_warning = to

    def start(
        self, what: str, step: int, total: int, length: str, *, is_limit: bool = False
    ) -> None:
        """Announce the steps to come. `length` is the flag that set the run's length.

        With `is_limit`, the run may stop by itself before it has taken `total` steps.
        """
        self._may_stop_sooner = is_limit
        self._step = step
        self._total_steps = total
        if step >= total:
            self.say(
                f"The run has its {count(step, 'step')} already. Raise {length} to train further."
            )
        elif total == ENDLESS:
            self.say(f"Learning from step {step + 1} on: {what}")
        elif is_limit:
            until = f"until the score no longer rises, at most to step {total}"
            self.say(f"Training from step {step + 1} {until}: {what}")
        else:
            self.say(f"Training steps {step + 1} to {total}: {what}")

    def show_activity(self, activity: str) -> None:
        """Name in the live panel what the run is doing."""
        self._activity = activity

    def show_stopping(self) -> None:
        """Mark the live panel as stopping. A signal handler calls this, so it must not print."""
        self._is_stopping = True

    def show_step(self, line: Metrics, records: list[EpisodeRecord]) -> None:
        """Show a finished step, given its line of metrics and its episodes."""
        metric = main_metric(line)
        if metric == "reward" and line.get("rollouts") == 0:
            # Nothing was sampled, so any reward would be an earlier step's.
            value = None
        else:
            value = line[metric]
        self._record_step(line, value)

        is_control = "env_steps" in line
        is_too_soon = time.monotonic() < self._next_show_time
        if is_control and is_too_soon and self._step < self._total_steps:
            return
        if is_control:
            details = "  ".join(self._control_details(line))
        else:
            details = "  ".join(_language_details(line))

        if not self._live.is_started:
            self._next_show_time = time.monotonic() + LINE_INTERVAL_SECONDS
            score = f"{metric} {format_number(value)}"
            self.say(f"step {self._position()}  {score}  {details}  {self._time_left()}".rstrip())
            return

        self._next_show_time = time.monotonic() + PANEL_INTERVAL_SECONDS
        lines = [self._curve_line(metric, value)]
        if not is_control:
            lines.extend(_best_and_worst(records))
        lines.append(Text(details, "dim"))
        self._panel_lines = lines

    def show_evaluation(self, step: int, metrics: Metrics) -> None:
        """Print an evaluation's rewards."""
        scores = []
        for key, label in reward_labels(metrics).items():
            scores.append(f"{label} {format_number(metrics[key])}")
        text = f"{rows_scored(metrics)}, step {step}: {'  '.join(scores)}"
        if "eval_data_reward" in metrics:
            text += f"  (the data's {format_number(metrics['eval_data_reward'])})"
        unscored = unscored_episodes(metrics)
        if unscored:
            text += f"  ({count(unscored, 'episode')} excluded, and counted as the lowest score)"
        self.say(text)

    def _record_step(self, line: Metrics, value: float | None) -> None:
        self._step = line["step"]
        # A restart from a checkpoint repeats steps, whose earlier values no longer count.
        while self._curve and next(reversed(self._curve)) >= self._step:
            self._curve.popitem()
        if value is not None:
            self._curve[self._step] = value
        self._recent_seconds.append(line["step_seconds"])
        self._recent_env_steps.append(line.get("env_steps", 0))

    def _control_details(self, line: Metrics) -> Iterator[str]:
        if not line["env_steps"]:
            yield from _offline_details(line)
            return
        yield f"gradient {line['grad_norm']:.2f}"
        yield from _staleness_details(line)
        if "imitation_loss" in line:
            yield f"imitation loss {line['imitation_loss']:.2f}"
        if "guided_steps" in line and line["guided_steps"] is None:
            yield "guide alone"
        for key in ("guided_steps", "overridden", "late_actions"):
            if line.get(key):
                yield f"{key.replace('_', ' ')} {line[key]}"

        progress = f"{line['env_steps']:,} environment steps"
        # The counts are running totals, so the oldest step only marks where the interval starts.
        env_steps = self._recent_env_steps[-1] - self._recent_env_steps[0]
        seconds = sum(self._recent_seconds) - self._recent_seconds[0]
        if env_steps > 0:
            progress += f", {env_steps / seconds:,.0f} a second"
        yield progress

    def _curve_line(self, metric: str, value: float | None) -> Text:
        line = Text(f"{metric} ")
        line.append(format_number(value), "bold")
        line.append("  ")
        line.append(sparkline(list(self._curve.values())), "cyan")
        return line

    def _position(self) -> str:
        if self._total_steps == ENDLESS:
            return str(self._step)
        if self._may_stop_sooner:
            return f"{self._step} of at most {self._total_steps}"
        return f"{self._step}/{self._total_steps}"

    def _time_left(self) -> str:
        steps_left = self._total_steps - self._step
        if not self._recent_seconds or steps_left <= 0 or self._total_steps == ENDLESS:
            return ""
        # Such a run seldom comes near its limit, so the time until then would only mislead.
        if self._may_stop_sooner:
            return ""
        return f"{format_duration(fmean(self._recent_seconds) * steps_left)} left"

    def _panel(self) -> RenderableType:
        """Draw the live panel. rich calls this from a thread of its own."""
        activity = self._activity
        if self._is_stopping:
            activity += "; stopping (Ctrl-C again quits unsaved)"
        cells: list[RenderableType] = [self._spinner]
        if self._total_steps:
            bar = ProgressBar(self._total_steps, self._step, width=24)
            cells.extend([bar, self._position(), self._time_left()])
        cells.append(Text(activity, "dim"))
        header = Table.grid(padding=(0, 1))
        header.add_row(*cells)

        body = Table.grid()
        body.add_column(no_wrap=True, overflow="ellipsis")
        for line in self._panel_lines:
            body.add_row(line)
        return Group(header, body)


def _language_details(line: Metrics) -> Iterator[str]:
    if "grad_norm" in line:
        yield f"gradient {line['grad_norm']:.2f}"
    if line.get("informative_groups") is not None:
        yield f"informative {line['informative_groups']:.0%}"
    if "calls" in line:
        yield f"calls {line['calls']:.1f}"
    if "promoted" in line:
        yield f"held out {format_number(line['candidate_reward'])}"
    if line.get("promoted") == 0:
        yield "not promoted"
    if "completion_tokens" in line:
        yield f"tokens {line['completion_tokens']:.1f}"
    if "supervised_loss" in line:
        yield f"supervised, loss {line['supervised_loss']:.2f}"
    if "value_loss" in line:
        yield f"value loss {line['value_loss']:.3f}"
    if "kl" in line:
        yield f"KL {line['kl']:.3f}"
    for key in ("hinted", "replayed", *extensions("origin")):
        if key in line:
            yield f"{key} {line[key]}"
    if "dropped/filtered" in line:
        yield f"groups filtered {line['dropped/filtered']}"
    if line.get("excluded"):
        yield f"excluded {line['excluded']}"
    yield from _staleness_details(line)
    yield f"{line['step_seconds']:.1f} s"


def _offline_details(line: Metrics) -> Iterator[str]:
    if "value" in line:
        yield f"value {format_number(line['value'])}"
    yield f"gradient {line['grad_norm']:.2f}"
    yield f"{line['updates']:,} updates"


def _staleness_details(line: Metrics) -> Iterator[str]:
    if line["staleness_max"]:
        yield f"staleness {line['staleness_max']}"
    if DROPPED_AS_STALE in line:
        yield f"dropped as stale {line[DROPPED_AS_STALE]}"


def _best_and_worst(records: list[EpisodeRecord]) -> list[Text]:
    scored = [record for record in records if record.reward is not None]
    if not scored:
        return []
    scored.sort(key=attrgetter("reward"))
    return [_answer_line("best  ", scored[-1], "green"), _answer_line("worst ", scored[0], "red")]


def _answer_line(label: str, record: EpisodeRecord, colour: str) -> Text:
    line = Text(f"{label} ")
    line.append(format_number(record.reward), colour)
    line.append(f"  {excerpt(record.completion, 200)}")
    return line
