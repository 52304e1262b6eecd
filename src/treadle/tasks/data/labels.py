"""The words that label a row of totals. The patterns are read by both Python and Arrow."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from treadle.tasks.data.rows import column_key

TOTAL_WORDS = (
    "(grand |sub[- ]?|sous-|overall )?total[set]?|total général|totaal|(zwischen|gesamt|end)?summe|(ins)?gesamt|"
    "(gesamt|teil)?ergebnis|razem|toplam|celkem|итого|всего|合计|总计|小计|合計|総計|小計|합계"
)
SUM_WORDS = f"{TOTAL_WORDS}|sum|somme|suma|soma|summa|σ"  # noqa: RUF001
MEAN_WORDS = "average|avg|mean|mittelwert|durchschnitt|moyenne|promedio|media|gemiddelde|平均"
WORDS = f"({SUM_WORDS}|{MEAN_WORDS}|median|min(imum)?|max(imum)?|count|anzahl|overall|all)"
# "Total", "**Sum:**", "Total: 12" and "Total (3 rows)" have no other words that could make them a prompt.
BARE_LABEL = rf"[*_]*{WORDS}\.?\s?:?[*_]*:?|({TOTAL_WORDS}):? \(?\d[\d.,]*( [^\s?]+)?\)?"
# "Total January", and Excel's "January Total".
LABEL = rf"{BARE_LABEL}|({TOTAL_WORDS}):?( [^\s?]+){{1,2}}|([^\s?]+ ){{1,3}}({TOTAL_WORDS}):?"


def is_label(cell: Any) -> bool:
    return (
        isinstance(cell, str)
        and len(cell) < 80
        and re.fullmatch(LABEL, cell.strip(), re.IGNORECASE) is not None
    )


def is_bare_label(cell: str) -> bool:
    return re.fullmatch(BARE_LABEL, cell.strip(), re.IGNORECASE) is not None


def is_sum_label(label: str) -> bool:
    return re.search(SUM_WORDS, label, re.IGNORECASE) is not None


def may_be_totals(row: Mapping[str, Any], prompts: Collection[str] = ()) -> bool:
    """A quick first look: the row has a label, or one of the columns `prompts` is empty."""
    return any(
        is_label(cell) or (_is_empty(cell) and column_key(name) in prompts)
        for name, cell in row.items()
    )


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or (isinstance(cell, str) and not cell)
