"""Which episodes and images stay in `episodes.db`, and what it says of those that went."""

import random
import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from treadle.runtime.storage import retention
from treadle.runtime.storage.episodes import EpisodeLog, EpisodeRecord


@pytest.fixture
def log(tmp_path):
    with closing(EpisodeLog(tmp_path / "episodes.db")) as log:
        yield log


def query(log, text):
    with closing(sqlite3.connect(log.path)) as database:
        return database.execute(text).fetchall()


def group(step, split, row, size, image=None):
    def detail():
        return {"messages": [image], "images": {image: "data:"}} if image else {}

    return [
        EpisodeRecord(step, split, row, member, 1.0, "finished", "", detail())
        for member in range(size)
    ]


@pytest.mark.parametrize("seed", range(5))
def test_what_stays_is_the_newest_whole_groups_and_the_protected_evaluations(log, seed):
    generator = random.Random(seed)
    keep = generator.randint(1, 25)
    written = []
    best = 0
    for step in range(30):
        split = "train" if step % 4 else "eval"
        groups = [group(step, split, row, generator.randint(1, 5)) for row in range(3)]
        if split == "eval" and generator.random() < 0.4:
            best = step
        protected = {0, best, step - step % 4}
        log.add([record for records in groups for record in records], keep, protected)
        written += groups

        stored = query(log, "SELECT step, split, row, member FROM episodes ORDER BY id")
        expected = []
        removed = Counter()
        for index, records in enumerate(written):
            from_here_on = sum(map(len, written[index:]))
            is_protected = records[0].split == "eval" and records[0].step in protected
            if from_here_on <= keep or is_protected:
                expected += [record[:4] for record in records]
            else:
                removed[records[0][:2]] += len(records)
        assert stored == expected
        assert query(log, "SELECT * FROM removed") == [(*key, n) for key, n in removed.items()]


def test_a_protected_episode_keeps_an_image_that_a_removed_one_showed_later(log):
    log.add(group(0, "eval", 0, 1, "sha256:a"), 1, {0})
    log.add(group(1, "train", 0, 1, "sha256:a"), 1, {0})
    log.add(group(2, "eval", 0, 1, "sha256:b"), 1, {0, 2})
    log.add(group(3, "train", 0, 1, "sha256:c"), 1, {0, 2})
    log.add(group(4, "train", 0, 1, "sha256:d"), 1, {0, 2})
    images = "SELECT substr(digest, 8) FROM images ORDER BY digest"
    assert query(log, images) == [("a",), ("b",), ("d",)]
    log.add(group(5, "train", 0, 1), 1, {0})
    assert query(log, images) == [("a",)]


def test_protection_is_bounded_and_a_run_that_keeps_no_episodes_has_none(log):
    last_protected = retention.PROTECTED_ROWS - 1
    log.add(group(0, "eval", last_protected, 1) + group(0, "eval", last_protected + 1, 1), 1, {0})
    log.add(group(1, "train", 0, 1), 1, {0})
    assert query(log, "SELECT row FROM episodes WHERE split = 'eval'") == [(last_protected,)]
    for step in (2, 3):
        log.add(group(step, "train", 0, 2, "sha256:a"), 0, {0})
        assert query(log, "SELECT * FROM episodes") == query(log, "SELECT * FROM images") == []


def test_a_rewind_forgets_the_removals_of_the_steps_that_are_taken_again(log):
    for step in range(1, 7):
        log.add(group(step, "train", 0, 2), 2)
    log.rewind(2)
    assert query(log, "SELECT max(step), sum(episodes) FROM removed") == [(2, 4)]
    for step in (3, 4):
        log.add(group(step, "train", 0, 2), 2)
    assert query(log, "SELECT DISTINCT step FROM episodes") == [(4,)]
    assert query(log, "SELECT max(step), sum(episodes) FROM removed") == [(3, 6)]
