"""Settings of a control run. Those without a default here get their algorithm's from `defaults`."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat

from treadle.control.env_variation import read_noise, read_ranges
from treadle.runtime.settings import CommaSeparated, Device, Settings, omit
from treadle.tasks.settings import Data, Encoding, Function, PathOrValue

POLICY_FILE = "policy.json"  # marks a model folder as a control policy's
MINARI_METADATA = "data/metadata.json"  # marks a folder as a dataset of Minari's
ON_POLICY = ("ppo", "mappo", "impala", "distill")
OFFLINE = ("bc", "rebrac", "iql", "world_model")  # the algorithms that learn from `data` alone
PLANNING = ("mpc", "world_model")  # those whose policies plan with a learned model
DEFAULT_OFFLINE = "iql"  # for a run that has `data`, and names no environment and no algorithm
# The settings that say how a table is read.
TABLE_SETTINGS = ("columns", "reward", "reward_is_rate", "only_rows", "longest_step")
# The metrics by which the best policy can be chosen.
QUALITY_METRICS = ("reward", "log", "log_mean", "episode_length", "truncated")


def _check_env(value: Any) -> Any:
    if not (value is None or isinstance(value, str) or callable(value)):
        raise ValueError(
            "a run makes many environments, so give an id, or a function that makes one"
        )
    return value


def _read_exponent(value: Any) -> Any:
    """Read text like `1e6` as a number, since step counts are often written so."""
    if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE]\d+", value):
        return float(value)
    return value


def _lower_case(name: Any) -> str:
    return str(name).lower()


LargeCount = Annotated[int | None, BeforeValidator(_read_exponent)]
LayerWidths = Annotated[list[Annotated[int, Field(ge=1)]], CommaSeparated, Field(min_length=1)]
AlgorithmName = Literal[
    "ppo",
    "mappo",
    "impala",
    "distill",
    "sac",
    "td3",
    "dqn",
    "mpc",
    "world_model",
    "mrq",
    "bc",
    "rebrac",
    "iql",
]
EnvName = Annotated[Function | None, BeforeValidator(_check_env)]


class EnvSettings(Settings):
    """Control: the environment"""

    env: EnvName = None
    """A Gymnasium id, or `FILE.py:FUNCTION` or `MODULE:FUNCTION` that makes a single, vector or
    parallel one."""
    env_args: dict[str, Any] = {}
    """Arguments for making it, such as `--set env_args.gravity=-5`."""
    env_ranges: Annotated[dict[str, Any], BeforeValidator(read_ranges)] = {}
    """Arguments that are drawn anew for each episode: `[30.0, 50.0]`, whole numbers from `[2, 6]`,
    or `{choices = [...]}`."""
    observation_noise: Annotated[dict[str, NonNegativeFloat], BeforeValidator(read_noise)] = {}
    """The standard deviation of noise on observations, in their own units: one for all, or by name
    or index."""
    wrappers: Annotated[list[Function | dict[str, Any]], CommaSeparated] = []
    """Gymnasium's by name, or functions named like `env`; with arguments, `{name = "StickyAction",
    ...}`."""
    atari: bool = False
    """Atari's usual preprocessing: every fourth frame, in grey at 84 by 84, four stacked, and
    rewards clipped."""
    frame_stack: int | None = Field(None, ge=1)
    """How many of the latest observations the policy sees at once."""
    max_episode_steps: int | None = Field(None, ge=1)
    """Cut episodes off after this many steps, in place of the environment's own limit."""
    privileged: Annotated[list[str], CommaSeparated] = []
    """Keys of a Dict observation that only the critic sees."""
    policies: Literal["shared", "separate"] = "shared"
    """Whether PettingZoo agents with equal spaces share a policy."""
    central_critic: bool | None = None
    """Let each PettingZoo agent's critic see the whole state. `mappo` is `ppo` with this."""
    env_processes: int | None = Field(None, ge=0)
    """Subprocesses for each cohort's environments; by default none, unless a step takes over a
    millisecond."""
    env_timeout: float = Field(120.0, gt=0)
    """Seconds that making, resetting or stepping the environments may take."""


class CollectingSettings(Settings):
    """Control: collecting"""

    env_steps: LargeCount = Field(None, ge=1)
    """Environment steps in all, in place of `steps`, rounded up to whole training steps. Without
    either, `ppo`, `mappo` and `impala` stop when the task is solved or the return stalls."""
    num_envs: int | None = Field(None, ge=1)
    """Environments that run side by side."""
    rollout_steps: int | None = Field(None, ge=1)
    """How far each environment goes in one training step."""
    cohorts: int | None = Field(None, ge=1)
    """Sets of environments that can go to different workers; by default one a worker, or 4 with
    `deterministic`."""
    control_rate: float | None = Field(None, gt=0)
    """Actions a second, for a real machine. The actor keeps this pace, and the learner does what
    fits beside it."""


class RateLimitSettings(Settings):
    """Control: the actuators"""

    max_action_change: Annotated[list[Annotated[float, Field(gt=0)]], CommaSeparated] = []
    """The most that a Box action may change in one step, in its own units: one value, or one for
    each dimension."""


class LogSettings(Settings):
    """Logs and demonstrations"""

    data: Data = None
    """A Minari dataset or a table of transitions: all that `bc`, `rebrac` and `iql` see, or else
    demonstrations."""
    columns: dict[str, Annotated[list[str], CommaSeparated]] = {}
    """A table's columns where their names do not tell, such as `--set
    columns.observation=angle,speed`. `previous NAME` is a column's value in the row before."""
    reward: Annotated[list[Function], CommaSeparated] = []
    """`FILE.py:FUNCTION` that gives a step's reward from a table's `row`, or from `row` and
    `next_row`. Several are added up."""
    reward_is_rate: bool | None = None
    """Multiply each reward by its step's duration over the usual one. By default that is done for
    a function's rewards, and not for a column's."""
    only_rows: Annotated[list[str], CommaSeparated] = []
    """Conditions that a table's rows must all meet to be used, such as `mode=auto|cascade`,
    `mode!=off` or `flow>10`."""
    keep_sentinels: bool = False
    """Take a table's numbers such as -9999 or 1e30 as true. By default a few of them, far outside
    their column's other values, are bad cells."""
    longest_step: float | None = Field(None, gt=0)
    """A longer time between two rows is a gap, in seconds or in the time column's own unit. By
    default 1.5 usual steps, or 5 if they are uneven."""
    lags: int | None = Field(None, ge=0, le=1000)
    """How many past observations and actions the policy sees too, as a dead time or a hidden state
    may need. It keeps them itself when it acts."""
    holdout: float | None = Field(None, ge=0, lt=1)
    """The share of a log's stretches that is not learned from, so that the policy can be estimated
    on them. By default 0.2, if there is no `env` and the log has 5,000 steps."""
    action_range: Annotated[list[float], CommaSeparated] = []
    """`LOW,HIGH` of a table's actions, or a pair for each, if there is no `env`. By default the
    table's extremes."""
    encoding: Encoding = "utf-8"
    """The text encoding of a table, such as `cp1252` or `utf-16`."""


class StartSettings(Settings):
    """Warm starts"""

    model: Annotated[str | None, PathOrValue] = None
    """A control run or its model folder, whose actor and critic are trained further."""
    guide: Annotated[Function | None, PathOrValue] = None
    """A controller (`FILE.py:FUNCTION`) or a run that plays the start of each episode, and hands
    over ever earlier."""
    teacher: Annotated[Function | None, PathOrValue] = None
    """The run or controller that `distill` imitates. It sees the `privileged` parts too."""
    stages: list[dict[str, Any]] = Field([])
    """Runs in turn. Each has the last one as its `model`, or as its `teacher` if it is `distill`
    and names none."""


class TrialSettings(Settings):
    """Evaluating a policy"""

    eval_env: EnvName = None
    """Another environment to evaluate in, with the same spaces. It gets the same wrappers, but not
    `env_args` or `env_ranges`."""
    eval_env_args: dict[str, Any] = {}
    """Arguments for the evaluation's environment. Without `eval_env` they are laid over
    `env_args` and `env_ranges`."""
    eval_episodes: int = Field(10, ge=0)
    """Episodes in each of a run's evaluations, played without exploration; 0 for no evaluations.
    It is 50 for a run that stops by itself, and 400 with a `cost_limit`."""
    validation_episodes: int = Field(0, ge=0)
    """Other episodes, played now and then, which choose the model and when to stop. It is 30 for a
    run that stops by itself, and 400 with a `cost_limit`."""
    reward_threshold: float | None = Field(None, allow_inf_nan=False)
    """The mean return that counts as solving the task; by default the one that Gymnasium has
    registered."""
    video: bool = False
    """Film the first episode of each evaluation, as `clips/step-N.gif` in the run folder. The
    dashboard shows them."""

    def environment(self, training: EnvSettings) -> EnvSettings:
        """Return the settings of the evaluation's environment, given those of training's."""
        changes: dict[str, Any]
        if self.eval_env:
            changes = {"env": self.eval_env, "env_args": dict(self.eval_env_args), "env_ranges": {}}
        else:
            changes = {
                "env_args": training.env_args | self.eval_env_args,
                "env_ranges": omit(training.env_ranges, self.eval_env_args),
            }
        return training.model_copy(update=changes)


class NetworkSettings(Settings):
    """Control: the policy"""

    algorithm: Annotated[AlgorithmName, BeforeValidator(_lower_case)] = "ppo"
    """How experience becomes a policy. With `data` and no `env`, the default is `iql`. `mrq` is
    experimental."""
    hidden: LayerWidths | None = None
    """The widths of the actor's and the critic's hidden layers, such as `256,256`."""
    recurrent: bool | None = None
    """Give the policy a memory (a GRU), for tasks in which one observation does not say enough."""
    encoder: Function | None = None
    """`FILE.py:CLASS`, a torch module of your own that turns observations into features."""
    normalise_observations: bool | None = None
    """Standardise vectors by their running mean and variance, which are saved with the policy."""
    normalise_images: bool | None = None
    """The same for a Box with an image's shape and without a pixel's bounds. It follows
    `normalise_observations`."""
    normalise_critics: bool | None = None
    """Give the critics layer normalisation, which curbs their values for actions that nobody has
    tried."""
    plan_horizon: int | None = Field(None, ge=1, le=100)
    """How many steps ahead a plan goes. The critic values what comes after them."""
    plan_samples: int | None = Field(None, ge=8, le=10_000)
    """The plans that are tried in each round of a search."""
    plan_tolerance: float | None = Field(None, ge=0)
    """How far the state may stray before a new plan is made, as a share of its usual change in one
    step. 0 plans at every step."""
    device: Device = "auto"
    """`auto` takes a CUDA device only for images or an `encoder`, since small networks wait on the
    transfers."""


class UpdateSettings(Settings):
    """Control: updating the policy"""

    lr: float | None = Field(None, ge=0, le=1)
    """Adam's peak learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] | None = None
    """How the rate falls over the run."""
    max_grad_norm: float | None = Field(None, gt=0)
    """A longer gradient is scaled down to this norm."""
    gamma: float | None = Field(None, ge=0, le=1)
    """The discount: what a reward one step later is worth."""
    minibatch_size: int | None = Field(None, ge=1)
    """Transitions in each gradient step. A recurrent policy gets whole rollouts that add up to
    about this many."""
    update_epochs: int | None = Field(None, ge=1)
    """Passes over each step's experience."""
    gae_lambda: float | None = Field(None, ge=0, le=1)
    """From 0, which trusts the critic's next value, to 1, which trusts the rewards that
    followed."""
    clip_range: float | None = Field(None, gt=0)
    """How far a step may move an action's probability before its gradient stops."""
    entropy_coef: float | None = Field(None, ge=0)
    """The weight of a bonus for staying random."""
    value_coef: float | None = Field(None, ge=0)
    """The weight of the critic's squared error."""
    normalise_rewards: bool | None = None
    """Learn from rewards divided by their running size, so that their units do not matter. Logged
    returns are not."""
    curiosity: float | None = Field(None, ge=0)
    """The weight of a bonus for unfamiliar observations, which is about this large a step at
    first. It is experimental."""
    replay_size: LargeCount = Field(None, ge=1)
    """Transitions that the replay buffer holds."""
    learning_starts: int | None = Field(None, ge=0)
    """Environment steps before the first update. Their actions are random, or the `model`'s."""
    update_ratio: float | None = Field(None, gt=0)
    """Gradient steps for each environment step."""
    updates_per_step: int | None = Field(None, ge=1)
    """Gradient steps in each training step of a run that learns from `data` alone."""
    n_step: int | None = Field(None, ge=1)
    """Real rewards in each target, before the critic's estimate."""
    tau: float | None = Field(None, gt=0, le=1)
    """The share of the way that target networks move in each update."""
    exploration: float | None = Field(None, ge=0, le=1)
    """The deviation of the noise on actions from -1 to 1; for `dqn` the last share of random
    actions."""
    exploration_steps: LargeCount = Field(None, ge=1)
    """Environment steps over which that share falls from 1. In `ppo`, the noise on continuous
    actions is correlated in time for so long."""
    cost_limit: float | None = Field(None, ge=0, allow_inf_nan=False)
    """The most that an episode's mean `info["cost"]` may be, on average. The model is the best one
    that keeps it."""
    smoothness: float | None = Field(None, ge=0, allow_inf_nan=False)
    """The weight of a loss on each change of a continuous action, which stops chattering. It is on
    by default only with a `cost_limit`."""
    worst_share: float | None = Field(None, ge=0.05, le=1)
    """Give `sac` a quantile critic, and maximise the mean of this share of the worst returns
    (CVaR)."""
    initial_temperature: float | None = Field(None, gt=0)
    """The weight on entropy at the start, in units of a usual reward. It is learned from there."""
    imitation_coef: float | None = Field(None, ge=0)
    """How firmly the actor is held to the logged actions, for each squared spread of theirs that it
    strays."""
    critic_imitation_coef: float | None = Field(None, ge=0)
    """The same for the critic's targets, which lose this many standard deviations of the reward."""
    expectile: float | None = Field(None, ge=0.5, lt=1)
    """From 0.5, which values a state by the average logged action, towards 1, which values it by
    the best."""
    advantage_coef: float | None = Field(None, ge=0)
    """How much better actions are preferred in imitating, for each standard deviation of advantage.
    0 is `bc`."""
