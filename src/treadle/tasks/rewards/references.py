"""The texts that a row's answer stands for, whatever type its file gave it."""

import json
from typing import Any

import numpy as np

from treadle.tasks.rewards.thoughts import after_thoughts

# A float of each size can be trusted to this many significant digits.
FLOAT64_DIGITS = 15
FLOAT32_DIGITS = 6


def accepted_texts(answer: Any) -> list[str]:
    """Return each text that counts as right. A list means any of its items that is not empty."""
    items = answer if isinstance(answer, list | tuple) else [answer]
    texts = []
    for item in items:
        texts += _spellings(item)
    return [text for text in texts if text.strip()]


def as_text(answer: Any) -> str:
    """Write an answer as a model would: a container as JSON, and a reply without its thoughts."""
    if isinstance(answer, dict | list | tuple):
        return json.dumps(answer, ensure_ascii=False, default=str)
    text = str(answer)
    final_part = after_thoughts(text)
    if not final_part:
        return text
    return final_part


def _spellings(item: Any) -> list[str]:
    if item is None:
        return []
    if not isinstance(item, float) or item.is_integer():
        return [as_text(item)]

    # A float often carries noise that its author never wrote: 0.1 + 0.2 is 0.30000000000000004.
    spellings = [str(item), f"{item:.{FLOAT64_DIGITS}g}"]
    # And 0.1 in a column of 32-bit floats is 0.10000000149011612.
    as_float32 = f"{item:.{FLOAT32_DIGITS}g}"
    if len(str(item)) > FLOAT64_DIGITS and float(np.float32(as_float32)) == item:
        spellings.append(as_float32)
    return list(dict.fromkeys(spellings))
