"""The ways in which a run goes wrong without crashing. Each is said once, with its remedy."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from statistics import fmean

import torch

from treadle.errors import RunFailed
from treadle.lm.trajectory import FILTERED, trajectories
from treadle.runtime.diagnoses import Watch
from treadle.runtime.groups import DROPPED_AS_STALE, STALE, TRAIN, Group, Metrics
from treadle.tasks.data.examples import Example
from treadle.tasks.rewards.scores import Failure

GAP_TOLERANCE = {
    torch.float32: 1e-3,
    torch.bfloat16: 0.1,
}  # mean absolute difference of log-probabilities
GAP_STEPS = 5  # averaged, since a late step may score only a few tokens
FLAT_STEPS, IDLE_STEPS = 3, 5
FILTERED_STEPS = 20  # worth of groups in a row
STOP_AT_FAILING_SHARE = 0.75
SHARE_STEPS, WARN_AT_GRADIENT_SHARE = 5, 0.9
STALE_STEPS, WARN_AT_STALE_SHARE = 10, 0.1


class Diagnoses(Watch):
    def __init__(
        self,
        say: Callable[[str], None],
        examples: Mapping[str, Sequence[Example]],
        *,
        rows_per_step: int,
        is_task: bool,
        dtype: torch.dtype = torch.float32,
        total_steps: int = 0,
        already_said: Collection[str] = (),
        filters: Sequence[str] = (),
    ) -> None:
        super().__init__(say, already_said)
        self._examples, self._dtype, self._is_task = examples, dtype, is_task
        self._flat_limit, self._total_steps = min(FLAT_STEPS, total_steps), total_steps
        self._roles, self._used, self._skipped = (
            set[str](),
            Counter[str](),
            Counter[str](),
        )  # rows by policy
        # For each recent group, each episode's failure or None.
        self._recent: deque[list[Failure | None]] = deque(maxlen=max(32, 4 * rows_per_step))
        self._flat_steps = 0
        self._filters, self._filtered, self._filtered_limit = (
            filters,
            0,
            FILTERED_STEPS * rows_per_step,
        )
        self._gaps: deque[float] = deque(maxlen=GAP_STEPS)
        self._shares = defaultdict[str, deque[float]](
            lambda: deque(maxlen=SHARE_STEPS)
        )  # of a gradient, by role
        self._stale: deque[int] = deque(maxlen=STALE_STEPS)  # groups dropped in each recent step
        self._stale_limit = (
            WARN_AT_STALE_SHARE / (1 - WARN_AT_STALE_SHARE) * STALE_STEPS * rows_per_step
        )

    def observe_group(self, group: Group) -> None:
        if (
            group.dropped == STALE or group.lease.work.split not in self._examples
        ):  # live traffic has no rows
            return
        if group.lease.work.split == TRAIN:
            self._filtered = self._filtered + 1 if group.dropped == FILTERED else 0
        if self._filtered >= self._filtered_limit:
            raise RunFailed(
                f"Stopped, because keep ({', '.join(self._filters)}) left nothing to train on in the last "
                f"{self._filtered} groups. Loosen it, or use rows that the model sometimes gets right."
            )
        failures = [episode.failure for episode in trajectories(group)]
        place = self._examples[group.lease.work.split][group.lease.work.row].place
        for episode in trajectories(group):
            for notice in episode.notices:
                self._warn(notice, notice)
            if raised := episode.logged.get("raised"):
                self._warn(
                    "raised",
                    f"A task raised after the policy's mistake ({episode.logged.get('limit')}), so its episode gets "
                    "failure_reward; later ones are only marked as log/limit_reached. If this is a fault in your code, "
                    f"stop and mend it. It was on {place}:\n{raised}",
                )
        for failure in filter(None, failures):
            self._warn(
                failure.reason,
                f"An episode was excluded ({failure.reason}); more of its kind are only counted. "
                f"It was on {place}:\n{failure.detail}",
            )
        if group.dropped == "prompt_too_long" and not self._is_task:
            return  # costs nothing, and start-up made sure that other rows fit
        self._recent.append(failures)
        if any(failures):
            self._judge_failures()

    def observe_end(self) -> None:
        """The data has run out. If failures used up its end, the run has not really finished."""
        last = list(self._recent)[-(self._recent.maxlen or 0) // 4 :]
        if last and all(map(all, last)):
            self._judge_failures(final=True)

    def _judge_failures(self, *, final: bool = False) -> None:
        """Failures tend to arrive before successes, so a verdict needs several steps' worth of groups."""
        outcomes = [failure for group in self._recent for failure in group]
        failures = [failure for failure in outcomes if failure]
        share, filled = (
            len(failures) / len(outcomes),
            len(self._recent) / (self._recent.maxlen or 1),
        )
        reasons = Counter(failure.reason for failure in failures)
        kinds = ", ".join(f"{number} {reason}" for reason, number in reasons.most_common())
        count = f"{len(failures)} of the last {len(outcomes)}: {kinds}"
        if (
            final
            or (filled == 1 and share > STOP_AT_FAILING_SHARE)
            or (filled >= 0.5 and share == 1)
        ):
            usual = next(f for f in reversed(failures) if f.reason == reasons.most_common(1)[0][0])
            raise RunFailed(
                f"Stopped, because most episodes fail ({count}). The latest:\n{usual.detail}"
            )
        if filled >= 0.25 and share > 0.5:
            self._warn(
                "failing",
                f"Most episodes are failing ({count}), and failed episodes teach nothing. "
                "Try the reward with `treadle check`; return 0 for a wrong answer instead of raising.",
            )

    def observe_step(self, line: Metrics) -> None:
        self._hear_gradient(line["grad_norm"], "Lower lr, or try --dtype float32.")
        if "loss" not in line:  # which only imitation has
            self._watch_the_samples(line)
            self._watch_the_roles(line)
            self._watch_the_policies(line)

    def _watch_the_policies(self, line: Metrics) -> None:
        self._roles |= {found[1] for key in line if (found := re.fullmatch("role/(.+)/calls", key))}
        for name in [
            found[1] for key in line if (found := re.fullmatch("policy/(.+)/version", key))
        ]:
            version, waiting, stale = (
                line[f"policy/{name}/{key}"] for key in ("version", "waiting", DROPPED_AS_STALE)
            )
            self._used[name] += line[f"policy/{name}/groups"]
            self._skipped[name] += stale
            if not (version or waiting or stale) and line["step"] >= min(
                IDLE_STEPS, self._total_steps
            ):
                self._warn(
                    f"idle/{name}",
                    f"No role has called the policy {name}, so it has learned nothing. The roles so far: "
                    f"{', '.join(sorted(self._roles)) or 'none'}. Give it one of their names, or map one in [roles].",
                )
            if waiting and line["step"] == self._total_steps:
                self._warn(
                    f"waiting/{name}",
                    f"The run ends with {waiting} rows that the policy {name} has not learned from, since they are "
                    "fewer than its prompts_per_step. The checkpoint keeps them for a longer run.",
                )
            if self._skipped[name] > max(self._stale_limit, self._used[name] / 4):
                self._warn(
                    f"stale/{name}",
                    f"The policy {name} has skipped {self._skipped[name]} rows as too old, and learned from "
                    f"{self._used[name]}. Sampling runs as far ahead as any policy allows, so raise its staleness.",
                )

    def _watch_the_roles(self, line: Metrics) -> None:
        for key in line:
            if found := re.fullmatch("role/(.+)/gradient_share", key):
                (shares := self._shares[role := found[1]]).append(line[key])
                if len(shares) == SHARE_STEPS and fmean(shares) > WARN_AT_GRADIENT_SHARE:
                    self._warn(
                        key,
                        f"The role {role} makes {fmean(shares):.0%} of its policy's gradient, so the roles that share "
                        "that policy hardly learn. Unless they have nothing left to learn, give it a policy of its "
                        "own under [policies], or use --aggregation episode_mean if its replies are far longer.",
                    )

    def _watch_the_samples(self, line: Metrics) -> None:
        if line["informative_groups"] is not None:  # some policy was updated
            self._flat_steps = 0 if line["informative_groups"] else self._flat_steps + 1
        if self._flat_steps >= self._flat_limit:
            filtered = (
                f", or keep ({', '.join(self._filters)}) leaves no others" if self._filters else ""
            )
            self._warn(
                "flat",
                f"All rewards within each group are equal (mean {line['reward'] or 0:.3g}){filtered}, so there is "
                "nothing to learn from. If the task is solved, stop or use harder rows. If not, give partial credit "
                "(such as f1), use easier rows or raise group_size; `treadle check` tries the reward.",
            )
        if (line["truncated"] or 0) > 0.5:
            self._warn(
                "truncated",
                f"Most completions ({line['truncated']:.0%}) were cut off at the token limit, so the reward sees "
                "unfinished answers. Raise max_tokens or set stop, unless learning to be brief is the point.",
            )
        self._stale.append(line.get(DROPPED_AS_STALE, 0))
        if sum(self._stale) > self._stale_limit:
            self._warn(
                STALE,
                f"{sum(self._stale)} groups in {len(self._stale)} steps were dropped for ending too late, so the model "
                "learns less from slow rows; dropped_length/stale shows how long they were. Raise staleness, or set "
                "it to 0, which waits for every group.",
            )
        if line["logprob_gap"] is not None:
            self._gaps.append(line["logprob_gap"])
        if self._gaps and (gap := fmean(self._gaps)) > GAP_TOLERANCE[self._dtype]:
            self._warn(
                "gap",
                f"Sampler and learner disagree: their log-probabilities differ by {gap:.2g} on "
                f"average, above the tolerance of {GAP_TOLERANCE[self._dtype]:g}. Importance weights correct only "
                "part of that. Try --dtype float32, also on any remote workers; if it stays, this model is not "
                "supported.",
            )
