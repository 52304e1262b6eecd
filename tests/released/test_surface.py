"""A program that was written for a release keeps working: names may be added, and none may go or become required."""

from pathlib import Path

import pytest
from released.surface import REQUIRED, surface


def facts_of(release):
    for line in Path(__file__).with_name(f"{release}.txt").read_text().splitlines():
        if not line.startswith(" "):
            subject = line
        yield f"{subject}: {line.strip()}" if line.startswith(" ") else subject


@pytest.mark.parametrize("release", ["1.0"])
def test_all_that_was_released_is_still_there(release):
    then, now = set(facts_of(release)), surface()
    now |= {fact.partition(": ")[0] for fact in now}
    assert sorted(fact for fact in then - now if not fact.endswith(REQUIRED)) == []
    assert (
        sorted(
            fact
            for fact in now - then
            if fact.endswith(REQUIRED) and fact.partition(": ")[0] in then
        )
        == []
    )
