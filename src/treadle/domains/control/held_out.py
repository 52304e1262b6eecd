"""Decides how much of its log a run holds out, and tells later whether it did."""

from treadle.config.files import read_recipe
from treadle.config.recipe import ControlRecipe
from treadle.control.log_evaluation.stretches import HELD_OUT_SHARE, ROWS_TO_HOLD_OUT
from treadle.control.logs.log import Log
from treadle.control.settings import OFFLINE
from treadle.runtime.settings import user_path
from treadle.runtime.storage.folder import RunFolder

# A key of a run's metadata. With `lags`, its `data_sha256` is not that of the log as it stands.
SHA256_WITHOUT_LAGS = "data_sha256_without_lags"


def with_holdout(recipe: ControlRecipe, log: Log, *, has_weights: bool) -> ControlRecipe:
    """Fill in `holdout`, if an estimate from the log is all the evidence that a run will have.

    A run that `has_weights` has learned already, so it holds out just what it did before.
    """
    if recipe.holdout is not None or recipe.algorithm not in OFFLINE:
        return recipe
    if recipe.algorithm == "world_model":
        # It is a start for trials, and no policy to be judged.
        return recipe
    if has_weights:
        assert recipe.out
        stored = read_recipe(RunFolder(user_path(recipe.out)).recipe)
        return recipe.model_copy(update={"holdout": stored.get("holdout")})
    if recipe.env or len(log.without_lags) < ROWS_TO_HOLD_OUT or why_not_modelled(log):
        return recipe
    return recipe.model_copy(update={"holdout": HELD_OUT_SHARE})


def why_not_modelled(log: Log) -> str | None:
    """Say why no estimate can come from this log, whatever its size."""
    if log.team.has_images or log.team.masked:
        return "Images and action masks cannot be modelled, so this log gives no estimate."
    if not log.fragment.rewards.any():
        return "The log has no rewards, so it gives no estimate."
    return None


def has_learned_from(run: RunFolder, log: Log) -> bool:
    """Return whether this very log was a run's data, with or without lags."""
    metadata = run.metadata()
    return bool(metadata.get(SHA256_WITHOUT_LAGS, metadata.get("data_sha256")) == log.sha256)
