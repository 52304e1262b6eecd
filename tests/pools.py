"""Keeps a study's jobs in the test's own process, since each new one would import torch."""

from treadle.launch.studies import placing
from treadle.launch.studies.pools import InProcessPool


class _Pool(InProcessPool):
    def __init__(self, *_):
        pass

    def close(self):
        pass


def without_processes(monkeypatch):
    monkeypatch.setattr(placing, "ProcessPool", _Pool)
