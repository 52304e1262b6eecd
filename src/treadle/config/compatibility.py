"""The table of settings that are each valid, and do not go together.

A row is two features and the reason that a user reads. A recipe that has both features is refused,
by the first such row. In a reason, `{recipe.NAME}` stands for a setting's value, and any other
name in braces for a word that one of the two features supplies.

To add a row, write it here, give it an example in `tests/launch/test_compatibility.py`, and run
`make docs`. A check of a single setting or of an input stays beside what it checks.
"""

from enum import Enum
from typing import Any, NamedTuple

from treadle.config import features
from treadle.config.features import Feature, given, method, setting, without
from treadle.control.settings import PLANNING, TABLE_SETTINGS
from treadle.errors import UserError
from treadle.lm.presets import NOT_FOR_SFT
from treadle.runtime.extensions import extensions


class Scope(Enum):
    """What a part of the table is checked against. Each value is its heading in the manual."""

    TRAINING = "Any run"
    LANGUAGE = "A language model's run"
    LEARNER = "A language model's learner, and that of each policy"
    EARLIER_STAGE = "A language model's stages"
    SCORING = "Training or evaluating a language model"
    MODEL = "Wherever a language model is loaded"
    EVALUATION = "Evaluating a language model"
    SERVING = "Serving"
    CONTROL = "A control run"


class Conflict(NamedTuple):
    """Two features that do not go together. The second is tested only if the first is there."""

    first: Feature
    second: Feature
    reason: str

    def message(self, recipe: Any) -> str:
        """Return the reason, filled in for a recipe that has both features."""
        words = {**self.first.words(recipe), **self.second.words(recipe)}
        return self.reason.format(recipe=recipe, **words)


def conflicts_in(scope: Scope) -> list[Conflict]:
    """Return a scope's rows, followed by those of the experimental methods."""
    conflicts = list(CONFLICTS[scope])
    for table in extensions("conflicts").values():
        conflicts += table.get(scope, [])
    return conflicts


def refuse_conflicts(recipe: Any, scope: Scope) -> None:
    """Raise UserError if the recipe has both features of one of the scope's rows."""
    for conflict in conflicts_in(scope):
        if conflict.first.is_in(recipe) and conflict.second.is_in(recipe):
            raise UserError(conflict.message(recipe))


# A run never goes on unverified of its own accord.
VERIFIED_BECAUSE = "Other machines can reach {recipe.listen}, so workers are verified. "
OR_TRUST = "or if you trust every worker, pass --no-verify."
_TASK_CANNOT_BE_VERIFIED = (
    f"Verification needs rewards computed again, and a task's cannot be. Use --reward, {OR_TRUST}"
)
_TRUNCATION_CANNOT_BE_VERIFIED = (
    "Verification cannot check eval.top_k and eval.top_p, whose edge rounding moves. "
    f"Remove them, {OR_TRUST}"
)
_LIMIT_CANNOT_BE_VERIFIED = (
    f"Verification cannot check {{name}}, whose edge rounding moves. Remove it, {OR_TRUST}"
)

# These reasons are also those of some experimental rows.
TIMING_DECIDES = (
    "With {name}, timing decides what is trained on, so the run cannot be deterministic."
)
SFT_SAMPLES_NOTHING = "{name} does not apply to sft, which samples nothing. Remove it."
NEEDS_TLS = (
    "so it needs TLS. Give --tls-cert and --tls-key, or on a network that you trust --plain-http."
)
NOT_SHARDED = "A quantised base is not sharded. Use one learner."
NEEDS_A_CRITIC = "{name} applies only with a critic. Remove it, or use --advantage gae."
NOT_FOR_TRAFFIC = "'{name}' does not apply to learning from live traffic. Remove it."
ACTOR_SEES_ALL = (
    "privileged does not apply to {recipe.algorithm}, whose actor sees all. Remove it, or use ppo."
)

CONFLICTS: dict[Scope, list[Conflict]] = {
    Scope.TRAINING: [
        Conflict(
            features.REWARD_RESOURCES,
            features.RAY_WITHOUT_WORKERS,
            "Rewards get resources of their own only beside workers. Add --workers 1.",
        ),
        Conflict(
            features.ON_RAY,
            features.NUMBERED_GPU,
            "Ray deals the GPUs out. "
            "Use --device auto, and choose among them with CUDA_VISIBLE_DEVICES.",
        ),
        Conflict(
            features.ON_RAY,
            features.APPLE_GPU,
            "Ray does not deal out Apple's GPU. Remove workers and learners, or use --device cpu.",
        ),
    ],
    Scope.LANGUAGE: [
        Conflict(features.QUANTISED, features.SEVERAL_RANKS, NOT_SHARDED),
        Conflict(
            features.MOMENTS_ON_HOST,
            features.SEVERAL_RANKS,
            "Several learners shard the optimiser's state instead. Remove optimiser_state.",
        ),
        Conflict(
            setting("inline"),
            features.WORKERS,
            "inline runs your code in this process, and workers are other processes. "
            "Keep one of the two.",
        ),
        Conflict(
            setting("steps"), setting("epochs"), "Both steps and epochs are set. Keep one of them."
        ),
        Conflict(
            setting("inline"),
            setting("command"),
            "A command needs the gateway, which cannot answer a task that runs inline. "
            "Remove inline.",
        ),
        # Inference servers.
        Conflict(
            features.SERVER,
            features.DETERMINISTIC,
            "{recipe.engine} batches by timing, so it cannot be deterministic. "
            "Use --engine builtin.",
        ),
        Conflict(
            features.WORKERS,
            features.MISMATCHED_GPUS,
            "A worker gets {given:g} GPU (cluster.worker_gpus), and its engine would use {used} "
            "(server.tensor_parallel, with --engine vllm or sglang). Make them equal.",
        ),
        # Several policies.
        Conflict(
            features.POLICIES,
            features.SFT_POLICY,
            "sft trains one policy. Make it an earlier stage, which the policies then start from.",
        ),
        Conflict(
            features.POLICIES,
            features.SINGLE_REPLIES,
            "policies play roles, which only a task or a command has. Set --task, or remove them.",
        ),
        Conflict(
            features.POLICIES,
            features.DETERMINISTIC,
            "Several policies' engines take turns by timing, so the run cannot be deterministic.",
        ),
        # Remote workers.
        Conflict(
            setting("publish_every"),
            features.TOO_LITTLE_STALENESS,
            "With publish_every {recipe.publish_every}, staleness must be at least {least}.",
        ),
        Conflict(
            setting("publish_every"),
            without(features.ANY_WORKERS),
            "publish_every applies to a run with workers. Add --listen or --workers, or remove it.",
        ),
        Conflict(
            features.VERIFY,
            without(features.LISTEN),
            "verify is for remote workers. Add --listen HOST:PORT.",
        ),
        Conflict(
            setting("remote"),
            without(features.LISTEN),
            "[remote] is for remote workers. Add --listen HOST:PORT.",
        ),
        Conflict(features.DETERMINISTIC, setting("listen", "publish_every"), TIMING_DECIDES),
        Conflict(features.SFT, setting("listen", "publish_every"), SFT_SAMPLES_NOTHING),
        Conflict(
            features.LISTEN,
            features.COMMAND,
            "A remote worker runs no command on the run's word. Start it from a task.",
        ),
        Conflict(
            features.LISTEN,
            features.TASK_FROM_PYTHON,
            "A remote worker runs a task only from its own copy of a file. "
            "Write --task FILE.py:FUNCTION.",
        ),
        Conflict(
            features.LISTEN,
            features.PROVIDER_POLICY,
            "A remote worker calls no base_url on the run's word. "
            "Call that provider from the task.",
        ),
        Conflict(
            features.LISTEN,
            method("scope_rl"),
            "scope_rl needs rewards between its questions, and remote workers have none. "
            "Remove it.",
        ),
        Conflict(features.VERIFY, features.TASK, _TASK_CANNOT_BE_VERIFIED),
        Conflict(
            features.VERIFY_BY_DEFAULT, features.TASK, VERIFIED_BECAUSE + _TASK_CANNOT_BE_VERIFIED
        ),
        Conflict(features.VERIFY, features.TRUNCATED_EVALUATION, _TRUNCATION_CANNOT_BE_VERIFIED),
        Conflict(
            features.VERIFY_BY_DEFAULT,
            features.TRUNCATED_EVALUATION,
            VERIFIED_BECAUSE + _TRUNCATION_CANNOT_BE_VERIFIED,
        ),
        Conflict(
            features.public_address("listen"),
            without(features.TLS_OR_TRUST),
            "listen: other machines can reach {recipe.listen}, " + NEEDS_TLS,
        ),
        Conflict(setting("tls_key"), without(setting("tls_cert")), "tls_key needs tls_cert."),
        # Rows.
        Conflict(
            setting("eval_every"),
            without(features.HELD_OUT_ROWS),
            "eval_every needs held-out rows. Set --eval-data.",
        ),
        Conflict(
            features.KEEP_BEST,
            without(features.HELD_OUT_ROWS),
            "keep_best needs held-out rows. Set --eval-data.",
        ),
        Conflict(
            setting("tasks"),
            features.SHARED_ROWS,
            "Each of several tasks has its own data and eval_data. "
            "Move them into its [tasks.NAME].",
        ),
        # Top-k and top-p.
        Conflict(
            features.LIMITED_TOKENS,
            setting("candidates"),
            "With top_k or top_p, the candidates are the tokens that the sampler kept. "
            "Remove candidates; top_k sets their number.",
        ),
        Conflict(
            features.LIMITED_TOKENS,
            features.SERVER,
            "{recipe.engine} does not report exactly which tokens {name} kept, and the learner has "
            "to know. Remove it, or use --engine builtin.",
        ),
        Conflict(features.VERIFY, features.LIMITED_TOKENS, _LIMIT_CANNOT_BE_VERIFIED),
        Conflict(
            features.VERIFY_BY_DEFAULT,
            features.LIMITED_TOKENS,
            VERIFIED_BECAUSE + _LIMIT_CANNOT_BE_VERIFIED,
        ),
    ],
    Scope.LEARNER: [
        Conflict(
            features.SFT,
            setting(*NOT_FOR_SFT),
            "{name} does not apply to sft, which only imitates. Remove it.",
        ),
        Conflict(setting(*features.CRITIC_SETTINGS), without(features.CRITIC), NEEDS_A_CRITIC),
        Conflict(
            features.CHOSEN_CORRECTION,
            features.LOSS_CORRECTS_LAG,
            "The loss {name} makes up for the sampler's lag itself, and a correction would count "
            "it twice. Remove correction, or use --loss clip.",
        ),
        Conflict(
            features.ONE_EPISODE_A_ROW,
            features.COMPARING_METHOD,
            "{name} compares a row's episodes, so group_size must be 2 or more. "
            "For 1, use --algorithm reinforce_pp.",
        ),
        Conflict(
            setting("minibatches"),
            features.FEWER_ROWS_THAN_MINIBATCHES,
            "minibatches cannot be more than prompts_per_step, since groups are not split.",
        ),
        Conflict(
            setting("teacher"),
            without(setting("kl_coef")),
            "teacher acts through the KL term. Set --kl-coef, or use --algorithm distill.",
        ),
        Conflict(
            features.NO_ADVANTAGE,
            without(setting("teacher")),
            "With no advantage there is only a teacher to learn from. Name it with --teacher.",
        ),
        Conflict(
            method("replay"),
            features.ONE_ROW_A_STEP,
            "replay fills part of a step, so prompts_per_step must be 2 or more.",
        ),
    ],
    Scope.EARLIER_STAGE: [
        Conflict(
            features.EARLIER_STAGE,
            features.POLICIES,
            "A stage starts from one model, so only the last can have policies. Move them into it.",
        ),
        Conflict(
            features.EARLIER_STAGE,
            features.LISTEN,
            "Remote workers leave when a stage ends, so only the last can listen. "
            "Move listen into it.",
        ),
        Conflict(
            features.EARLIER_STAGE,
            features.QUANTISED,
            "The next stage would round away what this one has learned, so only the last can "
            "quantise. Move quantize into it.",
        ),
    ],
    Scope.SCORING: [
        Conflict(
            features.POLICIES,
            features.QUANTISED,
            "quantize is for a run with one policy. Remove it, or the policies.",
        ),
        Conflict(
            features.POLICIES,
            features.SERVER,
            "Several policies need --engine builtin. A frozen one can be at any server's base_url.",
        ),
        Conflict(
            features.ONLY_A_TASK,
            setting(
                "prompt_column",
                "prompt_template",
                "answer_column",
                "reward_weights",
                "reward_options",
            ),
            "{name} does not apply to a run with a task. Remove it.",
        ),
        Conflict(
            features.ONLY_REWARDS,
            setting("task_options", "max_turns"),
            "{name} does not apply to a run with no task. Remove it.",
        ),
        Conflict(
            features.ONLY_SINGLE_REPLIES,
            setting("failure_reward", "max_calls", "credit"),
            "{name} does not apply to a run with no task. Remove it.",
        ),
    ],
    Scope.MODEL: [
        Conflict(
            setting("lora"),
            without(setting("lora_rank")),
            "[lora] applies only with lora_rank. Set --lora-rank 16, or remove the section.",
        ),
        Conflict(
            features.SERVER_ON_ANY_GPU,
            features.LATER_GPU,
            "The server does not follow --device. "
            "Name its GPUs in server.env.CUDA_VISIBLE_DEVICES.",
        ),
    ],
    Scope.EVALUATION: [
        Conflict(
            setting("provider_model"),
            without(setting("base_url")),
            "provider_model applies only with base_url. Remove it, or pass --base-url.",
        ),
        Conflict(
            setting("base_url"),
            features.SERVER,
            "With base_url the provider samples, so engine does not apply. Remove it.",
        ),
        Conflict(
            setting("base_url"),
            setting("top_k"),
            "top_k cannot be sent to another provider. Remove it.",
        ),
    ],
    Scope.SERVING: [
        Conflict(
            features.LEARN,
            without(features.OUT),
            "--learn needs a folder for its checkpoints and its log. Pass --out DIR.",
        ),
        Conflict(features.LEARN, features.SETTING_FOR_ROWS, NOT_FOR_TRAFFIC),
        Conflict(features.LEARN, features.SETTING_FOR_SCALE, NOT_FOR_TRAFFIC),
        Conflict(
            features.LEARN,
            features.GIVEN_SERVER,
            "Learning from live traffic needs the built-in engine. Remove engine.",
        ),
        Conflict(
            given("log_traffic", "tolerance"),
            without(features.LEARN),
            "'{name}' applies only with --learn. Without it nothing is logged.",
        ),
    ],
    Scope.CONTROL: [
        Conflict(
            features.CONTROL_RUN,
            features.APPLE_GPU,
            "A control run keeps statistics in float64, which Apple's GPU lacks. Use --device cpu.",
        ),
        Conflict(
            features.CONTROL_RUN,
            setting("tensor_parallel"),
            "tensor_parallel is for language models. Remove it.",
        ),
        Conflict(
            setting("steps"),
            setting("env_steps"),
            "Both steps and env_steps are set. Keep one of them.",
        ),
        Conflict(
            features.CONTROL_RUN,
            features.SEVERAL_GPUS_A_WORKER,
            "cluster.worker_gpus cannot be above 1 in a control run, whose workers use one device.",
        ),
        Conflict(
            features.CONTROL_RUN,
            features.REWARD_RESOURCES,
            "cluster.reward_ settings do not apply to a control run, "
            "whose workers hold the environments.",
        ),
        Conflict(
            features.ANY_ALGORITHM,
            features.OTHER_ALGORITHMS_SETTING,
            "{name} does not apply to {recipe.algorithm}. Remove it, or choose from {algorithms}.",
        ),
        Conflict(
            features.control_algorithm("dqn", *PLANNING), setting("privileged"), ACTOR_SEES_ALL
        ),
        Conflict(
            features.COST_LIMIT,
            setting("data"),
            "A log has no costs, so its steps would seem free. Remove data or cost_limit.",
        ),
        Conflict(
            features.COST_LIMIT,
            setting("atari"),
            "atari clips rewards and skips steps with their costs. Remove it, or cost_limit.",
        ),
        Conflict(
            features.SMOOTHNESS,
            features.RECURRENT,
            "smoothness compares actions without the policy's memory. Remove it, or recurrent.",
        ),
        # Learning from logs.
        Conflict(
            features.OFFLINE_ALGORITHM,
            without(setting("data")),
            "{recipe.algorithm} learns from logs. Pass --data, with a Minari dataset or a table.",
        ),
        Conflict(
            features.OFFLINE_ALGORITHM,
            features.WORKERS,
            "{recipe.algorithm} collects nothing, so workers would idle. "
            "Remove them; --learners helps.",
        ),
        Conflict(
            features.ONLINE_ALGORITHM,
            without(features.ENV),
            "{recipe.algorithm} acts in an environment. Name one with --env.",
        ),
        Conflict(
            features.ENV_SETTING,
            without(features.ENV),
            "{name} needs an environment, and does not change the data. Set --env, or remove it.",
        ),
        # Real machines.
        Conflict(
            features.PACED_ACTOR,
            features.DETERMINISTIC,
            "Under a control_rate the clock decides what is learned, which deterministic cannot. "
            "Keep one.",
        ),
        Conflict(
            features.PACED_ACTOR,
            features.SEVERAL_LEARNERS,
            "Under a control_rate the clock decides what is learned, "
            "which several learners cannot. Keep one.",
        ),
        Conflict(
            features.PACED_ACTOR,
            features.LITTLE_STALENESS,
            "Under a control_rate the actor must not wait for the learner. Raise staleness to 4.",
        ),
        Conflict(
            features.PACED_ACTOR,
            features.MORE_COHORTS_THAN_WORKERS,
            "A worker's cohorts take turns, so they cannot keep a control_rate. Remove cohorts.",
        ),
        # Tables and evaluations.
        Conflict(
            setting("action_range", *TABLE_SETTINGS),
            without(setting("data")),
            "{name} describes a table, and no data is set. Pass --data, or remove it.",
        ),
        Conflict(
            setting("video"),
            without(features.PLAYED_EVALUATIONS),
            "video films the evaluations, which need an env and eval_episodes. "
            "Set those, or remove it.",
        ),
        Conflict(
            setting("eval_every"),
            without(features.ENV),
            "eval_every needs an environment. Set --env.",
        ),
        Conflict(
            setting("eval_every"),
            features.NO_EVAL_EPISODES,
            "eval_every needs evaluations. Raise eval_episodes.",
        ),
        Conflict(
            setting("validation_episodes", "reward_threshold"),
            without(features.ENV),
            "{name} needs an environment. Set --env.",
        ),
        Conflict(
            features.KEEP_BEST, without(features.ENV), "keep_best needs an environment. Set --env."
        ),
        Conflict(
            features.KEEP_BEST,
            features.NO_EVAL_EPISODES,
            "keep_best needs evaluations. Raise eval_episodes.",
        ),
    ],
}
