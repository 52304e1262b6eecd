"""The episode that `scope_rl` plans: a chain of sub-questions that leads up to the row's own."""

from dataclasses import replace

from treadle.lm.rollout.episodes import GroupRewards, reward_episode
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.router import RequestRouter
from treadle.lm.rollout.specs import GroupSpec
from treadle.tasks.messages import followed_by
from treadle.tasks.rewards.calling import RewardRequest
from treadle.tasks.rewards.scores import Failure, Score

FIRST_QUESTION = "First answer only this:"
LAST_QUESTION = "Now answer the original question."


async def chain_episode(
    router: RequestRouter, recorder: Recorder, request: RewardRequest, spec: GroupSpec
) -> Score | Failure:
    """Ask the sub-questions in turn and then the row's own question, until an answer is wrong.

    The row's rewards judge each answer. The episode's reward is the share that it got right.
    """
    row = request.example
    turns = [(question, row.with_answer(answer)) for question, answer in spec.chain]
    turns.append((LAST_QUESTION, row))

    passed = 0
    for question, example in turns:
        if passed == 0:
            prompt = followed_by(row.prompt, f"{FIRST_QUESTION} {question}")
        else:
            prompt = [*recorder.trajectory.messages, {"role": "user", "content": question}]
        turn_request = replace(request, example=replace(example, prompt=prompt))
        rewards = GroupRewards(router, turn_request, [recorder])
        result = await reward_episode(router, recorder, turn_request.example.chat(), rewards)

        if isinstance(result, Failure) and passed > 0 and recorder.hit_a_limit:
            break  # it has run out of room, and keeps what it got right
        if isinstance(result, Failure) or result.value is None:
            return result
        if result.value < spec.pass_threshold:
            break
        passed += 1
    return Score(spec.pass_threshold * (passed / len(turns)))
