"""All that can be known about a language run without loading its weights."""

import itertools
from collections.abc import Iterator
from statistics import median
from typing import Any

from treadle.errors import BadRequest, ContextFull, LimitReached, UserError, did_you_mean
from treadle.launch.conflicts import scale_warnings
from treadle.launch.language.inputs import Examples, checked_inputs, imitates
from treadle.launch.recipe import LanguageRecipe
from treadle.runtime.groups import TRAIN
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.data.examples import Example, to_examples
from treadle.tasks.data.load import load_rows
from treadle.tasks.data.rows import Row
from treadle.tasks.messages import Prompt, as_messages
from treadle.tasks.processes.protocol import Answer, Chat, Done, Start, TaskRequest
from treadle.tasks.rewards.calling import Completion, RewardRequest
from treadle.tasks.rewards.scores import Failure, Score, combine
from treadle.tasks.scoring import UserCode
from treadle.tasks.settings import DataSettings

GARBAGE = "}{ \\boxed{ <answer> 1/0 ```  ¯\\_(ツ)_/¯ ####"


def check_language(resolved: LanguageRecipe) -> dict[str, Any]:
    """Read the data and try each task's reward. If a model is named, also render a prompt and estimate the memory."""
    warnings, rewards = list(scale_warnings(resolved, resolved.prompts_per_step)), dict[str, Any]()
    with checked_inputs(resolved) as (examples, code):
        if has_model := bool(resolved.model or resolved.policies):  # only then is torch imported
            from treadle.launch.language.methods import checked_methods

            checked_methods(resolved, examples, code)
        first, trial = examples[TRAIN][0], _Trial(code, resolved.max_calls)
        firsts = {} if imitates(resolved) else {own.task: own for own in reversed(examples[TRAIN])}
        for task, example in reversed(firsts.items()):
            answer = example.answer[0] if isinstance(example.answer, list) and example.answer else example.answer
            texts = ({} if answer is None else {"the answer": str(answer)}) | {"empty text": "", "garbage": GARBAGE}
            results = {name: trial.score(example, text) for name, text in texts.items()}
            rewards |= {f"{task}: {name}" if task else name: _described(own) for name, own in results.items()}
            warnings += [f"{task}: {text}" if task else text for text in _judge(results, example.place)]
    report: dict[str, Any] = {
        "rows": {split: len(rows) for split, rows in examples.items()},
        "columns": list(first.row),
        "answer": first.answer if len(firsts) == 1 else None,
        "steps": resolved.length(len(examples[TRAIN]))[0],
        "rewards": rewards,
        "warnings": warnings,
    }
    if has_model:
        report |= _model_report(resolved, examples, trial, warnings)
    return report


def _model_report(recipe: LanguageRecipe, examples: Examples, trial: "_Trial", warnings: list[str]) -> dict[str, Any]:
    from treadle.launch.language.methods import describe_method
    from treadle.launch.language.team import Team, policy_or_team  # slow
    from treadle.lm.engine.server.process import find_program
    from treadle.lm.samplers import TEXT_FORMAT_NOTICE

    policy, first, chat = policy_or_team(recipe, examples, warnings.append), examples[TRAIN][0], trial.first_chat
    report: dict[str, Any] = {"method": describe_method(recipe)}
    if any(roles := {role: recipe.policy_of(role) for role in trial.roles}) or recipe.policies:
        report["roles"] = roles
    for role in sorted(recipe.roles.keys() - roles.keys()) if roles else ():
        warnings.append(f"[roles] names {role}, which this trial did not meet.{did_you_mean(role, roles)}")
    if isinstance(team := policy, Team):
        report["team"] = list(map(team.describe_member, team.members))
        for role in (role for role, name in roles.items() if name not in team.members):
            raise UserError(f"No policy plays the role '{role}'. Name one under [roles], or set model.")
        for name in team.certain if roles else ():
            if name not in roles.values() and team.settings[name].is_trained:
                warnings.append(f"No role had the policy {name} in this trial. The roles were: {', '.join(roles)}.")
        asked = recipe.policy_of(chat.role) if chat else ""
        is_local = asked in team.members and not team.settings[asked].base_url
        policy, chat = (team.policies[asked], chat) if is_local else (next(iter(team.policies.values())), None)
    assert not isinstance(policy, Team)
    try:
        if chat := policy.chat_of(TRAIN, first) if first.prompt else chat:
            report["prompt"] = policy.renderer.render(chat).text
            warnings += [TEXT_FORMAT_NOTICE] if chat.tools and not policy.renderer.tool_format.is_native else []
    except (BadRequest, ContextFull) as error:
        raise UserError(f"{first.place}: the prompt {error}.") from None
    if lengths := policy.prompt_lengths.get(TRAIN):
        report["prompt_tokens"] = {"median": median(lengths), "max": max(lengths)}
    if policy.launch:
        report["server"] = {"program": find_program(policy.engine), "memory_share": policy.launch.memory_share}
    memory = {"least_bytes": policy.memory.least, "free_bytes": policy.memory.free}
    return report | {"hardware": str(policy.hardware), "memory": memory}


class _Trial:
    """Runs the user's code as training would, with a fixed text in the model's place."""

    def __init__(self, code: UserCode, max_calls: int) -> None:
        self._code, self._max_calls, self._jobs = code, max_calls, itertools.count()
        self.first_chat: ChatRequest | None = None
        self.roles: dict[str, None] = {}

    def score(self, example: Example, text: str) -> Score | Failure:
        scorer, signatures = self._code.scorers[example.task], self._code.pool.signatures
        if scorer.task is not None:
            return self._run(scorer.task, self._code.task_request(example, True, 1, 1), text)
        # Two, because a reward that takes a batch may compare its members.
        completions = [Completion(_reply(example.prompt, text), [0] * _tokens_in(text))] * 2
        results = [
            self._run(index, RewardRequest(example, completions[: 1 + signatures[index].takes_batch], 1, 1), text)
            for index in scorer.rewards
        ]
        return combine(scorer.names, scorer.weights, results)

    def _run(self, function: int, request: RewardRequest | TaskRequest, text: str) -> Score | Failure:
        pool, calls = self._code.pool, 0
        pool.send(Start(next(self._jobs), function, request))
        while True:  # the pool keeps the deadline
            for event in pool.poll(0.1):
                if isinstance(event, Done):
                    return event.results if isinstance(event.results, Failure) else event.results[0]
                if isinstance(event, Chat):
                    calls, self.first_chat = calls + 1, self.first_chat or event.request
                    self.roles[event.request.role] = None
                    is_allowed = calls <= self._max_calls
                    reply = _reply(event.request.prompt, text) if is_allowed else LimitReached("max_calls")
                    pool.send(Answer(event.job, event.call, reply))


def _reply(prompt: Prompt, text: str) -> Reply:
    messages = [*as_messages(prompt), {"role": "assistant", "content": text}]
    return Reply(text, messages, "finished", completion_tokens=_tokens_in(text))


def _tokens_in(text: str) -> int:
    """Roughly, without a tokenizer: its words and the end. No sampled reply has none, and rewards divide by it."""
    return len(text.split()) + 1


def _described(result: Score | Failure) -> dict[str, Any]:
    if isinstance(result, Failure):
        return {"reward": None, "failure": result.reason}
    return {"reward": result.value, "parts": result.parts}


def _judge(results: dict[str, Score | Failure], place: str) -> Iterator[str]:
    failures = {name: result for name, result in results.items() if isinstance(result, Failure)}
    if failures:
        name, failure = next(iter(failures.items()))
        if len(failures) == len(results):
            raise UserError(
                f"Your code failed on {place}, whatever stood in for the model's reply. With {name}:\n{failure.detail}"
            )
        texts = " and ".join(failures)
        yield f"On {texts} the episode is excluded, not scored low. Return 0 for bad answers.\n{failure.detail}"
    values = {name: result.value for name, result in results.items() if isinstance(result, Score)}
    if values and all(value is None for value in values.values()):
        yield "The reward was None on every text, and such episodes are excluded. Does the function return its score?"
    right = values.pop("the answer", None)
    if right is not None and any(value is not None and value >= right for value in values.values()):
        yield (
            "The row's own answer scores no better than empty text or garbage. "
            "Unless it lacks a format that you ask for, mend the reward."
        )
    for result in results.values():
        if errors := [v for k, v in getattr(result, "logged", {}).items() if k.endswith("_error")]:
            yield f"A reward with weight 0 failed: {errors[0]}"
            break


def read_rows(resolved: LanguageRecipe) -> tuple[list[Row], str | None]:
    """The training rows as they were read, and why rewards could not be trained on them, if so."""
    rows = load_rows(resolved.data, resolved.part(DataSettings))
    problem = None
    try:
        if not (resolved.task or resolved.command or imitates(resolved)):
            to_examples(rows, resolved.part(DataSettings))
    except UserError as error:
        problem = str(error)
    return [row for _, row in rows], problem
