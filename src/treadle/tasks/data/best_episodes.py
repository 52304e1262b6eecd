"""Reads the episodes of `treadle rollout` as transcripts, of which only the best are imitated.

For each row and each role, that is the episode with the highest reward, if it has passed. Each of
that role's contexts in it is one example.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from treadle.errors import UserError
from treadle.tasks.data.chat_columns import read_template_kwargs
from treadle.tasks.data.episode_format import Context, RolloutEpisode
from treadle.tasks.data.examples import Example, ExampleSequence, SampledReply, SampledTranscript
from treadle.tasks.data.rows import PlacedRow, Row
from treadle.tasks.data.sequences import ChainedSequence, RowSequence
from treadle.tasks.data.turns import standard_messages
from treadle.tasks.messages import as_messages, checked_prompt

# No other data has all of these columns.
TELLING_COLUMNS = ("format", "row_ids", "contexts")
# This column is added to a chosen episode, to say which of its contexts is meant.
CONTEXT_COLUMN = "context_number"
NOT_FOR_ROLLOUTS = (
    "These are episodes from treadle rollout, which only --algorithm sft trains on. "
    "For anything else, name the rows that they were sampled on."
)

_ROLE_REWARDS = TypeAdapter(dict[str, float])
_OBJECTS = TypeAdapter(list[dict[str, Any]])
_OBJECT = TypeAdapter(dict[str, Any])


class BestEpisodes(NamedTuple):
    """The transcripts to imitate, and a sentence on how they were chosen."""

    examples: ExampleSequence
    notice: str


class _Candidate(NamedTuple):
    """One role's part in one episode."""

    reward: float
    is_whole: bool  # none of its replies was cut off
    threshold: float
    episode_index: int
    context_numbers: list[int]


def are_episodes(rows: RowSequence) -> bool:
    """Say whether rows are episodes from `treadle rollout`, in whatever file or table."""
    return set(TELLING_COLUMNS) <= set(rows.column_names)


def usage_in(rows: RowSequence) -> str:
    """Return the JSON that says how the first episode's row was read and its model prompted."""
    return _read_episode(*rows[0]).usage


def best_episodes(rows: RowSequence, pass_threshold: float | None) -> BestEpisodes:
    """Choose what to imitate. Without a `pass_threshold`, each episode is held to its own."""
    best: dict[tuple[str, str, str], _Candidate] = {}  # by task, row and role
    training_rows = set()
    held_out_rows = set()
    for index, (place, row) in enumerate(rows):
        episode = _read_episode(place, row)
        row_key = (episode.task, " ".join(episode.row_ids))
        if episode.held_out:
            held_out_rows.add(row_key)
            continue
        training_rows.add(row_key)
        for role, candidate in _candidates(episode, index, pass_threshold):
            key = (*row_key, role)
            # Of equally good episodes the first stays, so that none is favoured for its length.
            if key not in best or _rank(candidate) > _rank(best[key]):
                best[key] = candidate

    # Another file may have the same row without the mark.
    training_rows -= held_out_rows
    best = {key: each for key, each in best.items() if key[:2] in training_rows}
    chosen = {key: each for key, each in best.items() if each.reward >= each.threshold}
    if not chosen:
        raise _nothing_to_imitate(len(rows), list(best.values()), has_rows=bool(training_rows))
    # Episodes are written as they end, and the order of training should not follow that timing.
    places = [
        (chosen[key].episode_index, number)
        for key in sorted(chosen)
        for number in chosen[key].context_numbers
    ]
    episodes = len({candidate.episode_index for candidate in chosen.values()})
    rows_taken = len({(task, row) for task, row, _ in chosen})
    notice = (
        f"Imitating {episodes:,} of {len(rows):,} episodes: the best one that passed, for "
        f"{rows_taken:,} of {len(training_rows):,} rows."
    )
    if held_out_rows:
        notice += f" Held-out rows are left out: {len(held_out_rows):,} more."
    return BestEpisodes(ExampleSequence.over(_ChosenContexts(rows, places), _example), notice)


def _read_episode(place: str, row: Row) -> RolloutEpisode:
    try:
        # A data frame has NaN for the reward of an excluded episode, which `lookup` reads as None.
        episode = RolloutEpisode.model_validate({column: row.lookup(column) for column in row})
        _ROLE_REWARDS.validate_json(episode.role_rewards)
        _OBJECT.validate_python(json.loads(episode.logged))
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        raise _not_an_episode(place, f"{field}: {problem['msg']}") from None
    except (ValueError, RecursionError) as error:
        raise _not_an_episode(place, f"logged: {error}") from None
    return episode


def _not_an_episode(place: str, problem: str) -> UserError:
    return UserError(
        f"{place} is not an episode as treadle rollout writes it ({problem}). Remove it. "
        "Other transcripts need a run or a stage of their own."
    )


def _candidates(
    episode: RolloutEpisode, index: int, pass_threshold: float | None
) -> Iterator[tuple[str, _Candidate]]:
    """Yield each role that could be imitated in an episode, whatever its reward."""
    # A task that raised after the policy's mistake has `failure_reward`, which is no success.
    if episode.reward is None or episode.excluded or json.loads(episode.logged).get("raised"):
        return
    if pass_threshold is None:
        pass_threshold = episode.pass_threshold
    numbers_by_role: dict[str, list[int]] = {}
    for number, context in enumerate(episode.contexts):
        if not context.frozen and _learned_replies(context):
            numbers_by_role.setdefault(context.role, []).append(number)

    role_rewards = _ROLE_REWARDS.validate_json(episode.role_rewards)
    for role, numbers in numbers_by_role.items():
        replies = [reply for number in numbers for reply in episode.contexts[number].replies]
        is_whole = all(reply.end_reason != "truncated" for reply in replies)
        reward = role_rewards.get(role, episode.reward)
        yield role, _Candidate(reward, is_whole, pass_threshold, index, numbers)


def _rank(candidate: _Candidate) -> tuple[float, bool]:
    return candidate.reward, candidate.is_whole


def _learned_replies(context: Context) -> list[SampledReply]:
    """Return a context's replies, but for tool calls that could not be read."""
    return [
        SampledReply(reply.message, reply.start, reply.end)
        for reply in context.replies
        if reply.end_reason != "bad_tool_call"
    ]


def _nothing_to_imitate(episodes: int, best: Sequence[_Candidate], *, has_rows: bool) -> UserError:
    if not has_rows:
        return UserError(
            f"All {episodes:,} episodes are of held-out rows, which are never trained on. "
            "Roll out training rows."
        )
    if not best:
        return UserError(f"None of the {episodes:,} episodes has a reward, so none is imitated.")
    rewards = sorted(candidate.reward for candidate in best)
    return UserError(
        f"None of the {episodes:,} episodes has passed, which takes a reward of "
        f"{best[0].threshold:g}. The rows' best rewards have the median "
        f"{rewards[len(rewards) // 2]:.3g} and reach {rewards[-1]:.3g}. If less is worth "
        "imitating, set --pass-threshold. Otherwise roll out more samples, or a stronger model."
    )


class _ChosenContexts(ChainedSequence[PlacedRow]):
    """The chosen episodes, each once for every context that is imitated."""

    def __init__(self, rows: RowSequence, places: Sequence[tuple[int, int]]) -> None:
        """Each of the `places` is the index of an episode and the number of a context."""
        super().__init__([len(places)])
        self._rows = rows
        self._places = places

    def _build(self, part_index: int, offset: int) -> PlacedRow:
        index, context_number = self._places[offset]
        placed: PlacedRow = self._rows[index]
        placed.row[CONTEXT_COLUMN] = context_number
        return placed


def _example(place: str, row: Row) -> Example:
    """Return one context as a transcript, in which only the model's own replies are learned."""
    episode = _read_episode(place, row)
    context = episode.contexts[row[CONTEXT_COLUMN]]
    try:
        turns = standard_messages(json.loads(context.messages))
        messages = as_messages(checked_prompt(turns, row.folder))
        tools = tuple(_OBJECTS.validate_python(json.loads(context.tools)))
        if not all("name" in tool["function"] for tool in tools):
            raise ValueError("has a tool without a name")
        template_kwargs = read_template_kwargs(context.chat_template_kwargs)
        row_ids = tuple(int.from_bytes(bytes.fromhex(text)[:8]) for text in episode.row_ids)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise _not_an_episode(place, f"its context {error}") from None

    replies = _learned_replies(context)
    learned = {reply.message for reply in replies}
    # Whoever edits the messages wants those to be learned, and not the tokens from before.
    tokens = context.tokens if context.checksum == context.current_checksum() else []
    example = Example(
        place,
        row,
        prompt=messages,
        tools=tools,
        template_kwargs=template_kwargs,
        unlearned=frozenset(range(len(messages))) - learned,
        sampled=SampledTranscript(row_ids, context.tokenizer_id, tokens, context.mask, replies),
    )
    if set(example.learned_indices()) != learned:
        raise _not_an_episode(place, "its replies are not where its messages have them")
    return example
