"""Puts the estimates from a log into words."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from treadle.console.tables import aligned
from treadle.console.text import count, sanitise

SHOWN_COLUMNS = 6  # of an observation or an action

Result = Mapping[str, Any]


def estimate_lines(result: Result) -> Iterator[str]:
    """Yield each policy's answer, and then the figures behind the answers."""
    for estimate in result["estimates"]:
        yield f"{sanitise(estimate['name'])}: {answer_sentence(estimate)}"
    yield from filter(None, dict.fromkeys(own["remedy"] for own in result["estimates"]))
    yield ""
    yield from evidence_lines(result)


def answer_sentence(estimate: Result) -> str:
    """Say how a policy compares with the logging controller, and why."""
    if estimate["answer"] == "cannot tell":
        return f"cannot tell, because {estimate['reason']}."
    return f"{estimate['answer']} than the logging controller, because {estimate['reason']}."


def evidence_lines(result: Result) -> Iterator[str]:
    """Yield a table of the estimates, and say what they rest on."""
    stretches = result["held_out_stretches"]
    yield (
        f"Estimated on {stretches:,} held-out stretch{'es' if stretches > 1 else ''}, which are "
        f"{result['held_out_transitions']:,} of the log's {result['transitions']:,} steps:"
    )
    yield from aligned(_table(result))
    yield from _notes(result)
    yield ""
    yield from _model_lines(result)


def _table(result: Result) -> Iterator[list[str]]:
    yield ["", "return", "gain in the model (95%)", "gain by fitted Q", "strays", "unfamiliar"]
    logger = result["logging_controller"]
    distance = _distance(logger["action_distance"], result)
    yield ["logging controller", _rounded(logger["rollouts"]), "", "", distance, ""]
    for estimate in result["estimates"]:
        fitted_q = _gain(estimate["fitted_q"])
        if not estimate["fitted_q"]["counts"]:
            fitted_q += " *"
        yield [
            sanitise(estimate["name"]),
            _rounded(estimate["rollouts"]["value"]),
            _gain(estimate["rollouts"]),
            fitted_q,
            _distance(estimate["action_distance"], result),
            f"{estimate['unfamiliar']:.0%}",
        ]


def _notes(result: Result) -> Iterator[str]:
    start = "an episode's start" if result["trials_are_episodes"] else "all over the stretches"
    logged_return = _rounded(result["logging_controller"]["logged_return"])
    yield (
        f"return: over {count(result['horizon'], 'step')}, in {result['trials']} trials from "
        f"{start}. The log itself earned {logged_return} in them."
    )
    yield f"fitted Q: discounted by {result['gamma']:.3g} a step, so only its sign compares."
    if result["has_choices"]:
        yield "strays: how often it would choose otherwise than the log did."
    else:
        names = _listed(result["action_names"])
        yield f"strays: the mean distance from the logged {names}."
    yield "unfamiliar: the share of its steps in the model that are unlike any in the log."
    if not all(estimate["fitted_q"]["counts"] for estimate in result["estimates"]):
        yield "*: fitted Q cannot follow a controller's memory, so it has no say in the answer."


def _model_lines(result: Result) -> Iterator[str]:
    model = result["model"]
    sees = f"the last {count(model['history'], 'step')}" if model["history"] else "no past steps"
    yield f"The model sees {sees}. On the held-out stretches it predicts:"
    shares = dict(zip(result["observation_names"], model["many_steps"], strict=True))
    modelled = {name: share for name, share in shares.items() if share is not None}
    if modelled:
        worst_first = sorted(modelled, key=modelled.__getitem__)
        columns = _listed([f"{name} {_percent(modelled[name])}" for name in worst_first])
        ahead = count(model["steps_ahead"], "step")
        yield f"  {_percent(model['dynamics'])} of the changes over {ahead} ({columns})"
    for key, words in {"reward": "rewards", "terminations": "terminations"}.items():
        if model[key] is not None:
            yield f"  {_percent(model[key])} of the variance of the {words}"
    replayed = [name for name in shares if name not in modelled]
    if replayed:
        yield f"  nothing of {_listed(replayed)}, whose changes are replayed from the log"
    yield f"{_percent(result['variety'])} of the logged actions do not follow from the state."


def _gain(figures: Result) -> str:
    low, high = figures["interval"]
    return f"{_rounded(figures['gain'], '+')} ({_rounded(low, '+')} to {_rounded(high, '+')})"


def _distance(distances: Sequence[float], result: Result) -> str:
    if result["has_choices"]:
        return _listed([f"{share:.0%}" for share in distances])
    return _listed([_rounded(distance) for distance in distances])


def _rounded(value: float, sign: str = "") -> str:
    """Return three significant digits, which is more than an estimate has."""
    if abs(value) >= 100:
        return f"{value:{sign},.0f}"
    return f"{value:{sign}.3g}"


def _percent(share: float) -> str:
    return f"{max(0, share):.1%}"


def _listed(texts: Sequence[str]) -> str:
    shown = ", ".join(map(sanitise, texts[:SHOWN_COLUMNS]))
    if len(texts) > SHOWN_COLUMNS:
        return f"{shown} and {len(texts) - SHOWN_COLUMNS} more"
    return shown
