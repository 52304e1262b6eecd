"""Find the place to change in a repository: search it for a name, and pick a file of the hits."""

import random
import re
import sysconfig
from collections import defaultdict
from pathlib import Path

import treadle

# Python's own library is a repository that every machine has.
REPOSITORY = Path(sysconfig.get_path("stdlib"))
MOST_HITS = 3
# This matches a line up to the name of a function that it defines or calls.
USE = re.compile(r"(?P<line>(?:def |[\w.]*\.)?\b(?P<name>[a-z]\w{3,}))\(")
REPORTS = [
    "{name} crashes on empty input.",
    "Since the update, {name} is very slow.",
    "I get a wrong result from {name} on Windows.",
    "Please add a timeout to {name}.",
]
INSTRUCTIONS = [
    {"role": "system", "content": "Search for the function in the report. Then name its file."},
    {"role": "user", "content": "There is a typo in read_all somewhere."},
    {"role": "assistant", "content": "read_all"},
    {"role": "user", "content": "main.py: store.read_all\nstore.py: def read_all\nWhich file?"},
    {"role": "assistant", "content": "store.py"},
]


def index_repository() -> dict[str, dict[str, str]]:
    """Return a line with each function's name from each file. A definition goes before a call."""
    index = defaultdict(dict)
    for file in sorted(REPOSITORY.glob("*.py")):
        for use in USE.finditer(file.read_text("utf-8")):
            lines = index[use["name"]]
            if file.name not in lines or use["line"].startswith("def "):
                lines[file.name] = use["line"]
    return dict(index)


def defining_files(name: str) -> list[str]:
    """Return the files that define a function of this name."""
    return [file for file, line in INDEX[name].items() if line.startswith("def ")]


INDEX = index_repository()
# One file defines each of these, and others call it.
FUNCTIONS = [
    name for name in INDEX if len(defining_files(name)) == 1 and 1 < len(INDEX[name]) <= MOST_HITS
]
random.Random(0).shuffle(FUNCTIONS)
TEST_FUNCTIONS = FUNCTIONS[:80]
TRAINING_FUNCTIONS = FUNCTIONS[80:]


async def play(episode: treadle.Episode, row: dict) -> dict:
    """Reward the file that defines the reported function. Evaluations ask about other functions."""
    rng = random.Random(row["seed"])
    name = rng.choice(TRAINING_FUNCTIONS if episode.training else TEST_FUNCTIONS)
    (file,) = defining_files(name)
    report = rng.choice(REPORTS).format(name=name)

    query = await episode.chat([*INSTRUCTIONS, {"role": "user", "content": report}], stop="\n")
    hits = INDEX.get(query.text.strip(), {})
    query.reward = file in hits
    if file not in hits:
        return {"score": False, "found": False}

    listing = [f"{path}: {line}" for path, line in hits.items()][:MOST_HITS]
    question = {"role": "user", "content": "\n".join([*listing, "Which file?"])}
    reply = await episode.chat([*query.messages, question], stop="\n")
    return {"score": reply.text.strip() == file, "found": True}
