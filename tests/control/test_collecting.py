from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from gymnasium.vector import AutoresetMode

from treadle.control.collector import Cohort
from treadle.control.envs.factory import EnvFactory
from treadle.control.envs.parallel import STATE
from treadle.control.envs.subprocesses import open_envs
from treadle.control.fragments import CODEC, Fragment
from treadle.control.learners.registry import build_actors
from treadle.control.learners.replay import ReplayBuffer, Transitions, successors
from treadle.control.settings import EnvSettings, NetworkSettings


def collect(size=2, steps=10, processes=0, rollouts=1, **settings):
    factory = EnvFactory.from_settings(EnvSettings(**settings))
    actors = build_actors(factory.teams, NetworkSettings(hidden=[4], device="cpu"))
    with closing(open_envs(factory, size, processes)) as envs:
        cohort = Cohort(envs, size, actors, seed=0)
        return [cohort.collect(steps, np.random.default_rng(0)) for _ in range(rollouts)]


def transitions(fragment, n=1):
    return Transitions.of(fragment.map(torch.as_tensor), 0.5, n)


def table(experiences, n=1):
    rows = []
    for experience in experiences:
        now, _, rewards, discounts, after = transitions(experience.fragments["policy"], n)
        rows += torch.column_stack(
            [now["observation"], rewards, discounts, after["observation"]]
        ).tolist()
    return rows


@pytest.mark.parametrize(
    "env", [toys.Counting, *(partial(toys.counting, mode=mode) for mode in AutoresetMode)]
)
@pytest.mark.parametrize("steps", [1, 3, 24])
def test_every_autoreset_mode_gives_the_same_transitions_and_none_crosses_episodes(env, steps):
    experiences = collect(env=env, steps=steps, rollouts=24 // steps)
    expected = [
        [
            episode,
            time,
            10 * episode + time + 1,
            0 if (episode % 2, time) == (0, 2) else 0.5,
            episode,
            time + 1,
        ]
        for first in (0, 1)
        for episode in range(first, 4)
        for time in range(3 + episode % 2)
    ]
    assert sorted(row for row in table(experiences) if row[0] < 4) == sorted(expected)
    episodes = [
        episode for experience in experiences for episode in experience.episodes if episode.env == 0
    ]
    assert [episode[:4] for episode in episodes[:2]] == [
        (6, 3, False, {"log/time": 3, "log_mean/time": 2}),
        (50, 4, True, {"log/time": 4, "log_mean/time": 2.5}),
    ]


def test_n_step_transitions_stop_at_the_end_of_an_episode_or_a_rollout():
    assert table(collect(env=toys.Counting, size=1, steps=8), n=2) == [
        [0, 0, 1 + 2 / 2, 0.25, 0, 2],
        [0, 1, 2 + 3 / 2, 0, 0, 3],
        [0, 2, 3, 0, 0, 3],
        [1, 0, 11 + 12 / 2, 0.25, 1, 2],
        [1, 1, 12 + 13 / 2, 0.25, 1, 3],
        [1, 2, 13 + 14 / 2, 0.25, 1, 4],
        [1, 3, 14, 0.5, 1, 4],
        [2, 0, 21, 0.5, 2, 1],
    ]


def test_fragments_side_by_side_and_from_a_checkpoint_keep_their_transitions():
    parts = [collect(env=toys.Counting, size=size)[0] for size in (1, 3)]
    restored = [CODEC.decode(CODEC.encode(part)) for part in parts]
    whole = type(parts[0])(
        {"policy": Fragment.concat_slots([part.fragments["policy"] for part in restored])}, []
    )
    assert sorted(table([whole])) == sorted(table(parts))
    assert restored[1].episodes == parts[1].episodes


def test_the_replay_buffer_keeps_the_latest():
    replay = ReplayBuffer(
        EnvFactory.from_settings(EnvSettings(env=toys.Counting)).teams["policy"], capacity=5
    )
    for steps in (7, 3):
        fragment = collect(env=toys.Counting, size=1, steps=steps)[0].fragments["policy"]
        replay.add(replay.latest, transitions(fragment), successors(fragment.map(torch.as_tensor)))
    rows = torch.arange(5) + replay.latest.start
    rewards, next_rewards = (
        replay.table.rewards[own].tolist() for own in (rows, rows + replay.next_offsets[rows])
    )
    following = dict(zip(rewards, next_rewards, strict=True))
    assert len(replay.latest) == 5
    assert following == {1: 2, 2: 3, 3: 3, 13: 14, 14: 14}


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_each_transition_knows_the_next_of_its_episode(mode):
    fragment = collect(env=partial(toys.counting, mode=mode), size=3, steps=12)[0].fragments[
        "policy"
    ]
    own, later = transitions(fragment), successors(fragment.map(torch.as_tensor))
    goes_on = later != torch.arange(len(later))
    assert goes_on.sum() == fragment.goes_on[:-1].sum()
    assert torch.equal(
        own.next_observations["observation"][goes_on],
        own.observations["observation"][later][goes_on],
    )


def overridden(num_envs, mode):
    return gym.vector.SyncVectorEnv([toys.Overridden] * num_envs, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("env", "processes"),
    [
        (toys.Overridden, 0),
        (toys.Overridden, 2),
        *((partial(overridden, mode=m), 0) for m in AutoresetMode),
    ],
)
def test_what_a_person_overrode_is_stored_as_taken(env, processes):
    fragment = collect(env=env, size=3, steps=20, processes=processes)[0].fragments["policy"]
    valid, steps = fragment.valid, fragment.observations["observation"][:-1, :, 0]
    assert (fragment.overridden == valid & (steps % 2 == 0)).all()
    assert (15 + 5 * fragment.actions[valid, 0].clip(-1, 1)) == pytest.approx(
        fragment.rewards[valid]
    )


def test_an_override_that_a_wrapper_only_quotes_is_none():
    env = partial(toys.Changed, change=lambda *step: (*step[:4], {"inner": step[4]}))
    assert not collect(env=lambda: env(toys.Overridden()))[0].fragments["policy"].overridden.any()


@pytest.mark.parametrize("env", [toys.Masked, toys.Party])
def test_subprocesses_give_what_one_process_gives(env):
    here, there = (
        CODEC.encode(collect(env=env, size=3, processes=processes)[0]) for processes in (0, 2)
    )
    assert here == there


def test_a_native_vector_environment_is_used_only_where_it_is_the_same_task():
    def kind(**settings):
        return EnvFactory.from_settings(EnvSettings(env="CartPole-v1", **settings)).kind

    assert kind() == kind(max_episode_steps=5) == "native"
    assert kind(frame_stack=2) == "single"
    assert {
        episode.length
        for episode in collect(env="CartPole-v1", max_episode_steps=5, steps=20)[0].episodes
    } == {5}


def test_arguments_wrappers_and_stacking_give_what_gymnasium_gives():
    wrappers = [
        {"name": "TransformReward", "func": lambda reward: 2 * reward},
        gym.wrappers.TimeAwareObservation,
    ]
    settings = {
        "env": "Pendulum-v1",
        "env_args": {"g": 2.0},
        "wrappers": wrappers,
        "frame_stack": 3,
    }
    fragment = collect(size=1, **settings)[0].fragments["policy"]
    env = gym.wrappers.FrameStackObservation(
        gym.wrappers.TimeAwareObservation(gym.make("Pendulum-v1", g=2.0)), 3
    )
    env.reset(seed=0)
    for step, action in enumerate(fragment.actions[:, 0]):
        observation, reward, *_ = env.step(np.clip(2 * action, -2, 2))
        assert fragment.observations["observation"][step + 1, 0] == pytest.approx(observation)
        assert fragment.rewards[step, 0] == pytest.approx(2 * reward)


def test_metrics_keep_their_values_whatever_types_the_copies_give():
    def odd(observation, *rest):
        is_odd = observation[0] % 2
        info = {
            "cost": 0.5 if is_odd else 0,
            "won": np.bool_(is_odd),
            "more": {"path": np.ones(2) if is_odd else None},
        }
        return observation, *rest[:3], info

    episodes = collect(env=lambda: toys.Changed(toys.Counting(), odd), steps=4)[0].episodes
    assert [(own.metrics["log_mean/cost"], own.metrics["log/won"]) for own in episodes] == [
        (0, 0),
        (0.5, 1),
    ]


def test_the_latest_of_stacked_masks_counts_and_an_empty_last_one_forbids_nothing():
    fragment = collect(
        env=toys.Masked, env_args={"by": "observation"}, frame_stack=2, size=1, steps=6
    )[0].fragments
    assert (
        transitions(fragment["policy"]).next_observations["action_mask"].sum(1).tolist()
        == [2, 2, 4] * 2
    )


@pytest.mark.slow
def test_atari_is_preprocessed():
    frames = (
        collect(env="ALE/Pong-v5", atari=True, size=1, steps=2)[0]
        .fragments["policy"]
        .observations["observation"]
    )
    assert frames.shape == (3, 1, 4, 84, 84)
    assert frames.dtype == np.uint8
    assert np.array_equal(frames[2, 0, :3], frames[1, 0, 1:])


def test_agents_that_leave_and_arrive_keep_their_slots():
    experience = collect(env=toys.Party, size=1, steps=5, central_critic=True)[0]
    guests, late = experience.fragments["guest"], experience.fragments["late"]
    assert guests.valid.T.tolist() == [[1, 1, 1, 1, 1], [1, 0, 0, 0, 1]]
    assert late.valid.T.tolist() == [[0, 0, 1, 1, 0]]
    assert guests.ends.tolist() == [[0, 1], [3, 0], [4, 1]]
    assert guests.terminated.sum(0).tolist() == [0, 2]
    seen, state = guests.observations["observation"], guests.observations[STATE]
    assert np.array_equal(guests.rewards, guests.valid & (guests.actions[..., 0] == seen[:-1]))
    assert np.array_equal(state[:, 0], np.hstack([seen, late.observations["observation"]]))
    assert experience.episodes[0].reward == pytest.approx(
        (guests.rewards[:4].sum() + late.rewards.sum()) / 3
    )
    separate = EnvFactory.from_settings(EnvSettings(env=toys.Party, policies="separate"))
    assert tuple(separate.teams) == toys.Party.possible_agents


@pytest.mark.filterwarnings("ignore:.*fork")
def test_copies_in_gymnasiums_own_processes_give_their_masks():
    env = partial(gym.vector.AsyncVectorEnv, [partial(toys.Masked, "method")] * 2)
    assert collect(env=env)[0].fragments["policy"].observations["action_mask"][0].sum() == 4


def test_a_later_reset_gets_no_options_either():
    class Strict(toys.Counting):
        def reset(self, *, seed=None, options=None):
            assert options is None
            return super().reset(seed=seed)

    assert len(collect(env=Strict)[0].episodes) == 5
