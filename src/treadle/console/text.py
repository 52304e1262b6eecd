"""Formats words and numbers for a terminal."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from statistics import fmean

from treadle.runtime.security.redaction import redact

BARS = "▁▂▃▄▅▆▇█"
# Terminal escapes, the marks that turn text around, and lone surrogates.
CONTROL_CHARACTER = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
CONTROL_CHARACTER_OR_LINE_BREAK = re.compile(rf"{CONTROL_CHARACTER.pattern}|[\u2028\u2029]")


def sanitise(text: str) -> str:
    """Mask secrets, and escape the characters with which text could steer the terminal."""
    return CONTROL_CHARACTER.sub(_python_escape, redact(text))


def _python_escape(match: re.Match[str]) -> str:
    return ascii(match[0]).strip("'")


def readable_json(value: object) -> str:
    """Return JSON in which accents stay, and control characters and line breaks are escaped."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    return CONTROL_CHARACTER_OR_LINE_BREAK.sub(_json_escape, text)


def _json_escape(match: re.Match[str]) -> str:
    return f"\\u{ord(match[0]):04x}"


def excerpt(text: str, width: int, *, from_end: bool = False) -> str:
    """Return the text as one sanitised line, cut to `width` characters."""
    if not text:
        line = "(empty)"
    elif text.isspace():
        line = "(only white space)"
    else:
        line = sanitise(" ".join(text.split()))

    if len(line) <= width:
        return line
    if from_end:
        return "…" + line[1 - width :]
    return line[: width - 1] + "…"


def count(number: int, noun: str) -> str:
    """Return the number with its noun, as in "1 step" and "1,000 steps"."""
    if number == 1:
        return f"{number:,} {noun}"
    if noun.endswith("s"):
        return f"{number:,} {noun}es"
    return f"{number:,} {noun}s"


def cell_name(cell: Mapping[str, object]) -> str:
    """Return the values of a grid's cell, as in "mass=30, delay=2"."""
    return ", ".join(f"{axis}={value}" for axis, value in cell.items())


def format_number(value: float | None) -> str:
    """Return the value to three decimals, or "none"."""
    if value is None:
        return "none"
    return f"{value:.3f}"


def format_duration(seconds: float) -> str:
    """Return a duration in its two largest units, as in "2 min 5 s"."""
    minutes, whole_seconds = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    if minutes:
        return f"{minutes} min {whole_seconds} s"
    return f"{whole_seconds} s"


def sparkline(values: Sequence[float], width: int = 45) -> str:
    """Return a curve of at most `width` characters, each the mean of neighbouring values."""
    if not values:
        return ""
    per_bar = math.ceil(len(values) / width)
    means = [fmean(values[start : start + per_bar]) for start in range(0, len(values), per_bar)]
    low = min(means)
    spread = max(means) - low
    if not spread:
        return BARS[0] * len(means)
    heights = [round((mean - low) / spread * (len(BARS) - 1)) for mean in means]
    return "".join(BARS[height] for height in heights)
