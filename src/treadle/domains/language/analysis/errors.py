"""Says where a model is wrong: in which rows, and between which labels."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from treadle.algorithms.classification import Prediction, label_report, look_like_labels
from treadle.domains.language.scored_rows import ScoredEpisode, ScoredRows
from treadle.tasks.rewards.thoughts import bare_answer


def wrong_rows(rows: ScoredRows, limit: int) -> dict[str, Any]:
    """Return how many rows have a wrong reply, and some of the worst such replies."""
    worst = [min(episodes, key=_reward_or_less) for episodes in rows.episodes]
    wrong = sorted((episode for episode in worst if not episode.is_right), key=_reward_or_less)
    shown = [episode._asdict() for episode in varied(wrong)[:limit]]
    return {"wrong_rows": len(wrong), "errors": shown}


def varied(episodes: Sequence[ScoredEpisode]) -> list[ScoredEpisode]:
    """Put the first episode of each answer first, so that a few do not all show one mistake."""
    seen = Counter[str | None]()
    turns = []
    for episode in episodes:
        turns.append(seen[episode.answer])
        seen[episode.answer] += 1
    return [episodes[index] for index in sorted(range(len(episodes)), key=turns.__getitem__)]


def label_figures(rows: ScoredRows, trained_labels: Sequence[str]) -> dict[str, Any] | None:
    """Return each class's precision and recall and the confusions, if the answers are labels."""
    answers = [episodes[0].answer for episodes in rows.episodes]
    texts = [answer for answer in answers if answer is not None]
    if len(texts) < len(answers):
        return None
    known_labels = [*trained_labels, *rows.recipe.labels]
    # The results of sums come again too, and are no classes.
    if not known_labels and ("math" in rows.recipe.reward or not look_like_labels(texts)):
        return None
    predictions = []
    for answer, episodes in zip(texts, rows.episodes, strict=True):
        for episode in episodes:
            predictions.append(Prediction(answer, bare_answer(episode.reply), episode.is_right))
    return label_report(predictions, known_labels)


def replies_without_label(report: dict[str, Any] | None) -> int:
    """Return how many wrong replies of a `label_figures` are none of the labels."""
    confusions = report["confusions"] if report else []
    return sum(each["rows"] for each in confusions if each["predicted"] is None)


def _reward_or_less(episode: ScoredEpisode) -> float:
    """An excluded episode comes before any that has a reward."""
    return -float("inf") if episode.reward is None else episode.reward
