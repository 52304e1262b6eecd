"""Seeded damage to sound inputs. `TREADLE_FUZZ=100 pytest -k damage` tries a hundred times as many."""

import copy
import os
import random

MORE = int(os.environ.get("TREADLE_FUZZ", 1))
SCRAPS = [bytes([byte]) for byte in b"\"',;:\\{}[]<>\n\r\t\x00 =.-e9"]
SCRAPS += ["é".encode(), b"\xff", b"\\ud800", b"NaN", b"1e999", b"9" * 5000, b"[" * 3000]
JUNK = [
    None,
    True,
    -1,
    0,
    2**70,
    0.5,
    "",
    "x",
    "data:",
    [],
    [None],
    [[]],
    [{}],
    {},
    {"type": "x"},
    {"type": []},
]


def damaged_bytes(sound, count):
    rng = random.Random(sound)
    for _ in range(count * MORE):
        data = sound
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(data) + 1)
            stop, scrap = start + rng.choice([0, 1, 1, 5, 40]), rng.choice(SCRAPS)
            data = (
                data[:start]
                + rng.choice([b"", scrap, scrap, rng.randbytes(1), 2 * data[start:stop]])
                + data[stop:]
            )
        yield data


def damaged_json(sound, count):
    """One value is dropped, or replaced by junk or by another part of the whole."""
    rng = random.Random(repr(sound))
    for _ in range(count * MORE):
        places = list(_places(whole := copy.deepcopy(sound)))
        (holder, key), (other, its_key) = rng.choice(places), rng.choice(places)
        if rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(rng.choice([*JUNK, *[other[its_key]] * 4]))
        yield whole


def _places(value):
    """Yield each container within a JSON value, with each of its keys or indices."""
    if not isinstance(value, dict | list):
        return
    keys = value if isinstance(value, dict) else range(len(value))
    for key in keys:
        yield value, key
        yield from _places(value[key])
