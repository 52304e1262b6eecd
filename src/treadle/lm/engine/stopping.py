"""Transitional: import StopChecker from requests."""

from treadle.lm.engine.requests import StopChecker

__all__ = ["StopChecker"]
