"""Goes from rows, and the settings that the user gave, to the settings that they left out."""

from collections.abc import Mapping
from typing import Any

from treadle.errors import UserError
from treadle.tasks.data.best_episodes import NOT_FOR_ROLLOUTS, are_episodes, usage_in
from treadle.tasks.data.generators import is_generated
from treadle.tasks.data.load import data_names
from treadle.tasks.picking.answer_picks import pick_for_answers
from treadle.tasks.picking.column_picks import ColumnPicker
from treadle.tasks.picking.draft import Draft, Picks
from treadle.tasks.settings import MixedTask

# The settings of a task that can be picked.
PICKED_KEYS = (
    "prompt_column",
    "prompt_template",
    "answer_column",
    "labels",
    "skip_incomplete",
    "reward",
    "reward_weights",
)
# With these, they are all that can be picked for a recipe.
PICKED_SETTINGS = (*PICKED_KEYS, "system", "max_tokens")


def pick_settings(
    task: MixedTask,
    *,
    imitates: bool = False,
    is_held_out: bool = False,
    saved: Mapping[str, Any] = {},
) -> Picks:
    """Return the settings that a task's rows need, beside those that it has.

    Args:
        task: The rows, and the settings that the user gave.
        imitates: The rows are for supervised learning, which can do without a reward.
        is_held_out: The rows are to be scored, and not trained on.
        saved: Settings that the model was trained with. They come first, where they fit the rows.
    """
    # A task writes its own prompts, so only episodes that are imitated have anything to pick.
    is_played = bool(task.task or task.command)
    if task.data is None or (is_played and not imitates):
        return Picks()
    if any(map(is_generated, data_names(task.data))):
        return Picks()
    draft = Draft(task, imitates=imitates, is_held_out=is_held_out)
    if are_episodes(draft.rows):
        if not imitates:
            raise UserError(f"data: {NOT_FOR_ROLLOUTS}")
        return Picks(usage=usage_in(draft.rows))
    if is_played:
        return Picks()
    columns = ColumnPicker(draft)
    columns.take_saved(saved)
    if columns.pick_columns():
        pick_for_answers(draft)
    return draft.picks
