import csv
import random
from contextlib import chdir

import pytest

import treadle

# A text's last word gives its label away.
WORDS = {"Fruit": "pear", "Tool": "saw", "Town": "oslo"}


@pytest.fixture(scope="session")
def classifier(byte_model, tmp_path_factory):
    """A run that has learned three labels from a table, with nothing set but how to train."""
    folder = tmp_path_factory.mktemp("classifier")
    chance = random.Random(0)
    with (folder / "table.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "kind"])
        # The numbers from 90 to 99 are left for new rows.
        for number in [*range(90), *range(100, 400)]:
            label = chance.choice(list(WORDS))
            writer.writerow([f"{number} {WORDS[label]}", label])
    with chdir(folder):
        run = treadle.train(
            model=byte_model,
            data="table.csv",
            algorithm="sft",
            system="Sort.",
            holdout=12,
            steps=150,
            lr=5e-3,
            dtype="float32",
            inline=True,
            out="run",
        )
    return folder / run.path
