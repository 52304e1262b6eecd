"""The ways in which a run goes wrong without crashing. Each is said once, with its remedy."""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from statistics import fmean

import torch

from treadle.errors import RunFailed
from treadle.lm.metrics.reporting import truncated_episodes
from treadle.lm.trajectory import FILTERED, Trajectory, trajectories
from treadle.runtime.groups import DROPPED_AS_STALE, STALE, TRAIN, Group, Metrics
from treadle.runtime.metrics.health import HealthMonitor
from treadle.tasks.data.examples import Example
from treadle.tasks.rewards.scores import Failure

# The mean absolute difference between the sampler's and the learner's log-probabilities.
GAP_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.1}
# The gap is averaged over this many steps, since a late step may score only a few tokens.
GAP_STEPS = 5
# How many steps in a row may have no informative group, or no call for a policy.
FLAT_STEPS = 3
IDLE_STEPS = 5
# A run that explores expects to search for a while, where rewards are sparse.
FLAT_STEPS_OF_EXPLORING = 30
# Groups are flat because their rows are solved, if the reward is this far up the range of rewards.
SOLVED_SHARE = 0.75
# Most replies may be cut off for this many steps in a row, while the model learns to end them.
TRUNCATED_STEPS = 10
# How many steps' worth of groups in a row the filters may drop.
FILTERED_STEPS = 20
STOP_AT_FAILING_SHARE = 0.75
# One role's share of the gradient, as a mean over this many steps.
WARN_AT_GRADIENT_SHARE = 0.9
SHARE_STEPS = 5
# The share of groups that were dropped as stale, over this many steps.
WARN_AT_STALE_SHARE = 0.1
STALE_STEPS = 10


class Diagnoses(HealthMonitor):
    """Watches a language run's groups and metrics. It warns, or stops a run that is hopeless."""

    def __init__(
        self,
        say: Callable[[str], None],
        examples: Mapping[str, Sequence[Example]],
        *,
        rows_per_step: int,
        is_task: bool,
        dtype: torch.dtype = torch.float32,
        total_steps: int = 0,
        has_fixed_rate: bool = True,
        explores: bool = False,
        limit_fits_answers: Callable[[], bool] = lambda: False,
        already_said: Collection[str] = (),
        filters: Sequence[str] = (),
    ) -> None:
        """Take the rows by split. `filters` has the names of the run's `keep` strategies.

        A run that `explores` samples more where it finds no reward. `limit_fits_answers` is slow,
        and says whether every right reply fits the token limit.
        """
        super().__init__(say, already_said)
        self._examples = examples
        self._rows_per_step = rows_per_step
        self._is_task = is_task
        self._gap_tolerance = GAP_TOLERANCE[dtype]
        self._total_steps = total_steps
        self._filter_names = ", ".join(filters)
        self._limit_fits_answers = limit_fits_answers
        self._flat_limit = FLAT_STEPS_OF_EXPLORING if explores else FLAT_STEPS
        self._non_finite_remedy = "Lower lr, or try --dtype float32."
        if not has_fixed_rate:
            self._non_finite_remedy = "Try --dtype float32, or set a small fixed --lr."

        # For each recent group, each episode's failure or None.
        self._recent_window = max(32, 4 * rows_per_step)
        self._recent_groups: deque[list[Failure | None]] = deque(maxlen=self._recent_window)
        self._filtered_in_a_row = 0
        # The reward of each of the latest steps in a row that had no informative group.
        self._flat_rewards: list[float] = []
        self._lowest_reward = math.inf
        self._highest_reward = -math.inf
        self._truncated_steps = 0
        self._gaps: deque[float] = deque(maxlen=GAP_STEPS)
        # How many groups each recent step dropped as stale, and how many are too many in all.
        self._stale_counts: deque[int] = deque(maxlen=STALE_STEPS)
        stale_for_each_used = WARN_AT_STALE_SHARE / (1 - WARN_AT_STALE_SHARE)
        self._stale_limit = stale_for_each_used * STALE_STEPS * rows_per_step

        self._roles_seen: set[str] = set()
        self._gradient_shares: dict[str, deque[float]] = defaultdict(
            partial(deque, maxlen=SHARE_STEPS)
        )
        # How many rows each policy has learned from, and how many it has skipped as too old.
        self._rows_used: Counter[str] = Counter()
        self._rows_skipped: Counter[str] = Counter()

    def observe_group(self, group: Group) -> None:
        """Pass on what a group's episodes have to say, and stop the run if most episodes fail."""
        work = group.lease.work
        # Live traffic has no rows.
        if group.dropped == STALE or work.split not in self._examples:
            return
        self._check_filters(group)
        self._note_rewards(trajectories(group))
        self._report_episodes(trajectories(group), self._examples[work.split][work.row].place)

        if group.dropped == "prompt_too_long" and not self._is_task:
            # This costs nothing, and the start-up checks made sure that other rows fit.
            return
        failures = [episode.failure for episode in trajectories(group)]
        self._recent_groups.append(failures)
        # A success can only end the warning.
        if any(failures) or self._holds.get("failing", True):
            self._check_failures(may_warn=any(failures))

    def observe_end(self) -> None:
        """Stop a run whose data has run out in failures, since it has not really finished."""
        last_groups = list(self._recent_groups)[-self._recent_window // 4 :]
        if last_groups and all(all(failures) for failures in last_groups):
            self._check_failures(is_final=True)

    def observe_step(self, line: Metrics) -> None:
        """Check a step's metrics."""
        self._check_gradient(line["grad_norm"], self._non_finite_remedy)
        # Only a run that imitates reports a loss, and it samples nothing.
        if "loss" in line:
            return
        self._check_flat_rewards(line)
        self._check_truncation(line)
        self._check_staleness(line)
        self._check_gap(line)
        for role in _names_in(line, "role/(.+)/gradient_share"):
            self._check_gradient_share(role, line)
        self._roles_seen.update(_names_in(line, "role/(.+)/calls"))
        for policy in _names_in(line, "policy/(.+)/version"):
            self._check_policy(policy, line)

    def _check_filters(self, group: Group) -> None:
        if group.lease.work.split == TRAIN:
            if group.dropped == FILTERED:
                self._filtered_in_a_row += 1
            else:
                self._filtered_in_a_row = 0
        if self._filtered_in_a_row >= FILTERED_STEPS * self._rows_per_step:
            raise RunFailed(
                f"Stopped, because keep ({self._filter_names}) left nothing to train on in the "
                f"last {self._filtered_in_a_row} groups. Loosen it, or use rows that the model "
                "sometimes gets right."
            )

    def _report_episodes(self, episodes: list[Trajectory], place: str) -> None:
        """Show each kind of notice and of failure once. `place` says where the row is."""
        for episode in episodes:
            for notice in episode.notices:
                self._warn(notice, notice)
            if episode.logged.get("raised"):
                self._warn(
                    "raised",
                    f"A task raised after the policy's mistake ({episode.logged.get('limit')}), "
                    "so its episode gets failure_reward; later ones are only marked as "
                    "log/limit_reached. If this is a fault in your code, stop and mend it. "
                    f"It was on {place}:\n{episode.logged['raised']}",
                )
        for episode in episodes:
            if episode.failure:
                self._warn(
                    episode.failure.reason,
                    f"An episode was excluded ({episode.failure.reason}); more of its kind are "
                    f"only counted. It was on {place}:\n{episode.failure.detail}",
                )

    def _check_failures(self, *, is_final: bool = False, may_warn: bool = True) -> None:
        """Judge the recent groups. Failures tend to arrive first, so that takes several steps."""
        outcomes = [outcome for group in self._recent_groups for outcome in group]
        failures = [outcome for outcome in outcomes if outcome]
        failing_share = len(failures) / max(1, len(outcomes))
        filled_share = len(self._recent_groups) / self._recent_window
        if filled_share >= 0.25:
            self._holds["failing"] = failing_share > 0.5
        if not may_warn:
            return
        reasons = Counter(failure.reason for failure in failures).most_common()
        kinds = ", ".join(f"{count} {reason}" for reason, count in reasons)
        summary = f"{len(failures)} of the last {len(outcomes)}: {kinds}"

        most_fail = filled_share == 1 and failing_share > STOP_AT_FAILING_SHARE
        all_fail = filled_share >= 0.5 and failing_share == 1
        if is_final or most_fail or all_fail:
            usual_reason, _ = reasons[0]
            usual = [failure for failure in failures if failure.reason == usual_reason]
            raise RunFailed(
                f"Stopped, because most episodes fail ({summary}). The latest:\n{usual[-1].detail}"
            )
        if self._holds.get("failing"):
            self._warn(
                "failing",
                f"Most episodes are failing ({summary}), and failed episodes teach nothing. Try "
                "the reward with `treadle check`; return 0 for a wrong answer instead of raising.",
            )

    def _note_rewards(self, episodes: list[Trajectory]) -> None:
        for episode in episodes:
            if episode.reward is not None:
                self._lowest_reward = min(self._lowest_reward, episode.reward)
                self._highest_reward = max(self._highest_reward, episode.reward)

    def _is_solved(self, reward: float) -> bool:
        """Say whether a reward is near the best, in a run that has also seen worse ones."""
        spread = self._highest_reward - self._lowest_reward
        return spread > 0 and reward >= self._lowest_reward + SOLVED_SHARE * spread

    def _check_flat_rewards(self, line: Metrics) -> None:
        # The metric is None in a step that updated no policy.
        if line["informative_groups"] == 0:
            self._flat_rewards.append(line["reward"] or 0)
        elif line["informative_groups"] is not None:
            self._flat_rewards = []
        else:
            return
        recent = self._flat_rewards[-self._flat_limit :]
        self._holds["flat"] = bool(recent) and not self._is_solved(fmean(recent))
        has_lasted = len(self._flat_rewards) >= min(self._flat_limit, self._total_steps)
        if not (self._holds["flat"] and has_lasted):
            return
        problem = f"All rewards within each group are equal (mean {line['reward'] or 0:.3g})"
        if self._filter_names:
            problem += f", or keep ({self._filter_names}) leaves no others"
        self._warn(
            "flat",
            f"{problem}, so there is nothing to learn from. If the task is solved, stop or use "
            "harder rows. If not, give partial credit (such as f1), use easier rows or raise "
            "group_size; `treadle check` tries the reward.",
        )

    def _check_truncation(self, line: Metrics) -> None:
        share = truncated_episodes(line)
        if share is None:
            return
        self._holds["truncated"] = share > 0.5
        if share <= 0.5:
            self._truncated_steps = 0
            return
        self._truncated_steps += 1
        has_lasted = self._truncated_steps >= TRUNCATED_STEPS or line["step"] == self._total_steps
        if has_lasted and not self._limit_fits_answers():
            self._warn(
                "truncated",
                f"{_what_was_cut_off(line, share)} at the token limit, so the reward sees "
                "unfinished answers. Raise max_tokens or set stop, unless learning to be brief is "
                "the point.",
            )

    def _check_staleness(self, line: Metrics) -> None:
        self._stale_counts.append(line.get(DROPPED_AS_STALE, 0))
        count = sum(self._stale_counts)
        is_too_many = count > self._stale_limit
        if is_too_many or len(self._stale_counts) == STALE_STEPS:
            self._holds[STALE] = is_too_many
        if is_too_many:
            self._warn(
                STALE,
                f"{count} groups in {len(self._stale_counts)} steps were dropped for ending too "
                "late, so the model learns less from slow rows; dropped_length/stale shows how "
                "long they were. Raise staleness, or set it to 0, which waits for every group.",
            )

    def _check_gap(self, line: Metrics) -> None:
        if line["logprob_gap"] is not None:
            self._gaps.append(line["logprob_gap"])
        if not self._gaps:
            return
        gap = fmean(self._gaps)
        self._holds["gap"] = gap > self._gap_tolerance
        if self._holds["gap"]:
            self._warn(
                "gap",
                f"Sampler and learner disagree: their log-probabilities differ by {gap:.2g} on "
                f"average, above the tolerance of {self._gap_tolerance:g}. Importance weights "
                "correct only part of that. Try --dtype float32, also on any remote workers; if "
                "it stays, this model is not supported.",
            )

    def _check_gradient_share(self, role: str, line: Metrics) -> None:
        key = f"role/{role}/gradient_share"
        shares = self._gradient_shares[role]
        shares.append(line[key])
        if len(shares) < SHARE_STEPS:
            return
        self._holds[key] = fmean(shares) > WARN_AT_GRADIENT_SHARE
        if self._holds[key]:
            self._warn(
                key,
                f"The role {role} makes {fmean(shares):.0%} of its policy's gradient, so the roles "
                "that share that policy hardly learn. Unless they have nothing left to learn, "
                "give it a policy of its own under [policies], or use --algorithm grpo "
                "--aggregation episode_mean if its replies are far longer.",
            )

    def _check_policy(self, name: str, line: Metrics) -> None:
        """Warn of a policy that is never called, that ends with rows unused, or that skips many."""
        version = line[f"policy/{name}/version"]
        waiting = line[f"policy/{name}/waiting"]
        stale = line[f"policy/{name}/{DROPPED_AS_STALE}"]
        self._rows_used[name] += line[f"policy/{name}/groups"]
        self._rows_skipped[name] += stale

        was_called = any((version, waiting, stale))
        self._holds[f"idle/{name}"] = not was_called
        if not was_called and line["step"] >= min(IDLE_STEPS, self._total_steps):
            roles = ", ".join(sorted(self._roles_seen)) or "none"
            self._warn(
                f"idle/{name}",
                f"No role has called the policy {name}, so it has learned nothing. The roles so "
                f"far: {roles}. Give it one of their names, or map one in [roles].",
            )
        self._holds[f"waiting/{name}"] = bool(waiting) and line["step"] == self._total_steps
        if self._holds[f"waiting/{name}"]:
            self._warn(
                f"waiting/{name}",
                f"The run ends with {waiting} rows that the policy {name} has not learned from, "
                "since they are fewer than its prompts_per_step. The checkpoint keeps them for a "
                "longer run.",
            )
        used = self._rows_used[name]
        skipped = self._rows_skipped[name]
        skips_many = skipped > max(self._stale_limit, used / 4)
        # After a resume, the first few rows cannot show that it has ended.
        if skips_many or used / 4 > self._stale_limit:
            self._holds[f"stale/{name}"] = skips_many
        if skips_many:
            self._warn(
                f"stale/{name}",
                f"The policy {name} has skipped {skipped} rows as too old, and learned from "
                f"{used}. Sampling runs as far ahead as any policy allows, so raise its staleness.",
            )


def _what_was_cut_off(line: Metrics, share: float) -> str:
    """Return the start of the warning, for a step in which that share of episodes was cut off."""
    if "truncated_episodes" not in line:
        return f"Most completions ({share:.0%}) were cut off"
    roles = _names_in(line, "role/(.+)/truncated")
    whose = " or ".join(role for role in roles if line[f"role/{role}/truncated"])
    if whose:
        return f"In most episodes ({share:.0%}) a reply of {whose} was cut off"
    return f"In most episodes ({share:.0%}) a reply was cut off"


def _names_in(line: Metrics, pattern: str) -> list[str]:
    """Return what the pattern's group matches, for each metric's key that fits the pattern."""
    matches = [re.fullmatch(pattern, key) for key in line]
    return [match.group(1) for match in matches if match]
