"""Recognises the words that label a row of totals.

Both Python and Arrow read these patterns. Arrow has no verbose mode, so they are built from named
parts. All are matched whatever the letter case.
"""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from treadle.tasks.data.rows import column_key, is_empty

TOTAL_WORDS = (
    "(grand |sub[- ]?|sous-|overall )?total[set]?|total général|totaal|"
    "(zwischen|gesamt|end)?summe|(ins)?gesamt|(gesamt|teil)?ergebnis|"
    "razem|toplam|celkem|итого|всего|合计|总计|小计|合計|総計|小計|합계"
)
SUM_WORDS = f"{TOTAL_WORDS}|sum|somme|suma|soma|summa|σ"  # noqa: RUF001
MEAN_WORDS = "average|avg|mean|mittelwert|durchschnitt|moyenne|promedio|media|gemiddelde|平均"
AGGREGATE_WORDS = f"{SUM_WORDS}|{MEAN_WORDS}|median|min(imum)?|max(imum)?|count|anzahl|overall|all"

_TOTAL = f"({TOTAL_WORDS}):?"
_ANY_WORD = r"[^\s?]+"
# "Total", "Avg." or "**Sum:**"
_WORD_ALONE = rf"[*_]*({AGGREGATE_WORDS})\.?\s?:?[*_]*:?"
# "Total: 12" or "Total (3 rows)"
_TOTAL_WITH_NUMBER = rf"{_TOTAL} \(?\d[\d.,]*( {_ANY_WORD})?\)?"
# "Total January"
_TOTAL_FIRST = f"{_TOTAL}( {_ANY_WORD}){{1,2}}"
# "January Total", as Excel writes it
_TOTAL_LAST = f"({_ANY_WORD} ){{1,3}}{_TOTAL}"

# A bare label has no other words that could make it a prompt.
BARE_LABEL = f"{_WORD_ALONE}|{_TOTAL_WITH_NUMBER}"
LABEL = f"{BARE_LABEL}|{_TOTAL_FIRST}|{_TOTAL_LAST}"
# A label has fewer characters than this.
LABEL_LENGTH_LIMIT = 80


def is_bare_label(cell: str) -> bool:
    """Return whether the cell is a label with no other words, such as "Total:"."""
    return re.fullmatch(BARE_LABEL, cell.strip(), re.IGNORECASE) is not None


def is_sum_label(label: str) -> bool:
    """Return whether a label announces a sum, and not a mean or another statistic."""
    return re.search(SUM_WORDS, label, re.IGNORECASE) is not None


def may_be_totals(row: Mapping[str, Any], prompts: Collection[str] = ()) -> bool:
    """Return whether the row has a label, or leaves one of the columns `prompts` empty.

    This quick look spares most data the full search of `totals.find_totals`.
    """
    for name, cell in row.items():
        if _is_label(cell):
            return True
        if _is_missing(cell) and column_key(name) in prompts:
            return True
    return False


def _is_label(cell: Any) -> bool:
    if not isinstance(cell, str) or len(cell) >= LABEL_LENGTH_LIMIT:
        return False
    return re.fullmatch(LABEL, cell.strip(), re.IGNORECASE) is not None


def _is_missing(cell: Any) -> bool:
    if isinstance(cell, float):
        return math.isnan(cell)
    return is_empty(cell)
