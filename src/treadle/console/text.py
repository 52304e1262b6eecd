"""Words and numbers for a terminal."""

import json
import re
from collections.abc import Sequence
from statistics import fmean

from treadle.runtime.redaction import redact

BARS = "▁▂▃▄▅▆▇█"
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Mask secrets, and spell out the characters with which a user's or a model's text could steer the terminal."""
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], redact(text))


def readable_json(value: object) -> str:
    """Accents stay as they are; control characters and Unicode's line breaks get JSON's own escapes."""
    text = json.dumps(value, default=str, ensure_ascii=False)
    return re.sub(
        f"{CONTROL.pattern}|[\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text
    )


def excerpt(text: str, width: int, *, from_end: bool = False) -> str:
    """One harmless line."""
    line = harmless(" ".join(text.split())) or ("(only white space)" if text else "(empty)")
    if len(line) <= width:
        return line
    return "…" + line[1 - width :] if from_end else line[: width - 1] + "…"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def sparkline(values: Sequence[float], width: int = 45) -> str:
    size = -(-len(values) // width) or 1
    means = [fmean(values[start : start + size]) for start in range(0, len(values), size)]
    low, high = min(means, default=0), max(means, default=0)
    return "".join(
        BARS[round((mean - low) / ((high - low) or 1) * (len(BARS) - 1))] for mean in means
    )
