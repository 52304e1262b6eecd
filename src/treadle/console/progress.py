"""Shows how far the work on a file's rows has come."""

import time

from treadle.console.terminal import Terminal
from treadle.console.text import format_duration

# Where there is no live panel, as in a log file, a line is printed this often.
LINE_INTERVAL_SECONDS = 10
# Many rows are worked on at once, so the first to end say little about the speed.
ROWS_FOR_AN_ESTIMATE = 128


class RowProgress:
    """Shows the finished rows, the speed and the time that is left."""

    def __init__(self, terminal: Terminal, total: int, *, finished: int) -> None:
        """`finished` rows were done earlier, and do not count towards the speed."""
        self._terminal = terminal
        self._total = total
        self._finished_at_start = finished
        self._started = time.monotonic()
        self._last_line_time = self._started
        terminal.show_activity(f"{finished:,} of {total:,} rows")

    def show(self, finished: int) -> None:
        """Show that so many rows are finished."""
        now = time.monotonic()
        text = f"{finished:,} of {self._total:,} rows ({finished / self._total:.0%})"
        finished_here = finished - self._finished_at_start
        if finished_here >= ROWS_FOR_AN_ESTIMATE:
            seconds_per_row = (now - self._started) / finished_here
            text += f", {format_duration(seconds_per_row * (self._total - finished))} left"
        self._terminal.show_activity(text)
        if not self._terminal.has_panel and now >= self._last_line_time + LINE_INTERVAL_SECONDS:
            self._last_line_time = now
            self._terminal.say(text)
