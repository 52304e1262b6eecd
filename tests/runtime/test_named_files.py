from pathlib import Path

import pytest

from treadle import RunFailed
from treadle.provenance.named_files import FileWatcher, data_files_of_code

FILES = ("a/dev/key.json", "b/dev/key.json", "test/key.json")
SETTINGS = {"reward": ["scoring.py:score"]}


@pytest.mark.parametrize("changed", FILES)
def test_files_of_the_same_name_in_several_folders_all_count(changed):
    for name in FILES:
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text("[1]")
    reads = ", ".join(f"open('{name}').read()" for name in FILES)
    Path("scoring.py").write_text(f"def score(): return {reads}")
    assert list(data_files_of_code(SETTINGS)) == ["key.json", "dev/key.json", "b/dev/key.json"]

    watch = FileWatcher(SETTINGS, pytest.fail)
    Path(changed).write_text("[1, 2]")
    with pytest.raises(RunFailed, match=changed):
        watch.check()
