"""What a control run says about its inputs when it starts."""

from collections.abc import Iterator

from treadle.console.text import count, excerpt
from treadle.control.initial_action import INITIAL_ACTION, start_in_words
from treadle.control.logged_moves import fast_moves_warnings
from treadle.control.logs.log import Log
from treadle.control.spaces import SOLO
from treadle.domains.control.inputs import ControlInputs


def describe_log(log: Log) -> str:
    """Return the log's size, and for a table what its columns were taken to be."""
    size = count(len(log), "logged transition")
    if not log.columns:
        return size
    observed = []
    for part in log.team.unlimited.parts:
        observed += log.spelled_columns[part]
    sees = excerpt(", ".join(observed), 80)
    acts = excerpt(", ".join(log.spelled_columns["action"]), 40)
    return f"{size} (sees {sees}; acts {acts} in {log.team.actions.text})"


def input_warnings(inputs: ControlInputs, total_steps: int) -> Iterator[str]:
    """Yield what is doubtful about a run's inputs, but no reason to refuse them."""
    recipe = inputs.recipe
    factory = inputs.env_factory
    if inputs.log:
        yield from inputs.log.warnings
        if recipe.algorithm == "world_model" and not inputs.log.fragment.rewards.any():
            yield "The data has no rewards, so this model cannot act until mpc has trained it too."
        yield from fast_moves_warnings(inputs.log.fragment, inputs.teams[SOLO])
    yield from _assumed_start_warnings(inputs)
    if factory is None:
        return
    yield from factory.warnings
    models_limit = inputs.model.recipe.get("cost_limit") if inputs.model else None
    if models_limit is not None and recipe.cost_limit is None:
        yield (
            "This run has no cost_limit, so it may unlearn the one that its model was trained to "
            f"keep. To keep it, pass --cost-limit {models_limit:g}."
        )

    env_steps = recipe.env_steps or total_steps * inputs.env_steps_per_step
    if env_steps <= (recipe.learning_starts or 0):
        yield (
            f"The run ends before learning_starts ({recipe.learning_starts:,} steps), "
            "so it learns nothing."
        )
    if factory.hides_autoreset:
        yield (
            "The vector environment has no metadata['autoreset_mode'], so Gymnasium's default is "
            "assumed: the step after an episode only resets. If it resets in the same step, "
            "declare that, or it is learned wrongly."
        )
    is_atari = factory.spec and "AtariEnv" in str(factory.spec.entry_point)
    if is_atari and not (recipe.atari or recipe.wrappers):
        yield "This Atari game is played without the usual preprocessing, which --atari turns on."


def _assumed_start_warnings(inputs: ControlInputs) -> Iterator[str]:
    """Say where a policy under a rate limit starts, if nobody has said where the actuators are."""
    for team in inputs.teams.values():
        space = team.actions
        if space.initial or not space.max_change:
            continue
        remedy = "When the policy takes over, give it their position: policy.reset(position)."
        if inputs.recipe.env:
            remedy = (
                f"If they stand elsewhere, set the environment's metadata['{INITIAL_ACTION}'] to "
                f"an action of {space.text}."
            )
        yield (
            "max_action_change assumes that the actuators stand at "
            f"{excerpt(start_in_words(space), 80)} when an episode starts. {remedy}"
        )
