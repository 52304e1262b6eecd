"""Says which control algorithms can learn which kinds of action."""

from treadle.control.settings import OFFLINE
from treadle.control.spaces import Space
from treadle.errors import UserError

# The kinds of action that each algorithm can learn.
_DISCRETE = "Discrete actions"
_CHOICES = "choices"
_BOUNDED_BOX = "Box actions with finite bounds"
_ANY = "any actions"
_ACTION_KINDS = {
    "ppo": [_ANY],
    "mappo": [_ANY],
    "impala": [_ANY],
    "distill": [_ANY],
    "sac": [_BOUNDED_BOX],
    "td3": [_BOUNDED_BOX],
    "dqn": [_DISCRETE],
    "mpc": [_DISCRETE, _BOUNDED_BOX],
    "world_model": [_DISCRETE, _BOUNDED_BOX],
    "mrq": [_DISCRETE, _BOUNDED_BOX],
    "bc": [_CHOICES, _BOUNDED_BOX],
    "rebrac": [_BOUNDED_BOX],
    "iql": [_CHOICES, _BOUNDED_BOX],
}
# These need several agents, a teacher or a later stage, so they are never suggested.
_SPECIAL_PURPOSE = ("mappo", "distill", "world_model")


def _kinds_of(actions: Space) -> set[str]:
    if actions.kind == "choice" and actions.shape == ():
        return {_ANY, _CHOICES, _DISCRETE}
    if actions.kind == "choice":
        return {_ANY, _CHOICES}
    if all(actions.bounded):
        return {_ANY, _BOUNDED_BOX}
    return {_ANY}


def refuse_unless_fitting(algorithm: str, actions: Space) -> None:
    """Raise `UserError` if the algorithm cannot learn these actions, and name those that can."""
    kinds = _kinds_of(actions)
    fitting = [name for name, learnable in _ACTION_KINDS.items() if kinds.intersection(learnable)]
    if algorithm in fitting:
        return
    offline = [name for name in fitting if name in OFFLINE and name not in _SPECIAL_PURPOSE]
    if algorithm in OFFLINE and offline:
        suggestions = offline
    else:
        suggestions = [name for name in fitting if name not in (*OFFLINE, *_SPECIAL_PURPOSE)]
    raise UserError(
        f"{algorithm} needs {' or '.join(_ACTION_KINDS[algorithm])}, and these are {actions.text}. "
        f"Choose from {', '.join(suggestions)}."
    )
