"""TextArena's real games, and through them how a catalogue's task reaches each command."""

import random
import sqlite3
import tomllib
from contextlib import closing
from pathlib import Path

import nltk
import pytest
from catalogues.playing import brief_run, outcomes, play_rows, shown
from runs import episodes, warned
from scripted import is_one_row, sampler

import treadle
from treadle.config.recipe import LanguageRecipe
from treadle.domains.language.catalogue_picks import AGAINST_ITSELF
from treadle.domains.language.evaluation import plan_evaluation
from treadle.domains.language.picking import with_picks
from treadle.launch.remote import setup
from treadle.remote.settings import WorkerSettings

NIM = "textarena:Nim-v0"
# Player 0 fumbles once, and takes the last pile.
NIM_MOVES = ["<think>[1 1]</think>[0 3]", "[1 4] I shall win", "what?", "2 5"]


def test_each_seat_is_a_role_with_its_own_reward_and_one_growing_conversation():
    model = sampler(NIM_MOVES)
    (episode,) = play_rows(model, [{"seed": 0, "seat": 1}], task=NIM, inline=True)
    assert [call.role for call in episode.calls] == ["player0", "player1", "player0", "player0"]
    assert episode.role_rewards == {"player0": 1, "player1": -1}
    assert episode.reward == -1
    assert [turn.reward for turn in episode.turns.values()] == [0, 0, -1, 0]
    assert is_one_row([call for call in episode.calls if call.role == "player0"])

    last_context = model.engine.contexts[-1]
    assert "Player 1 removes 4 from pile 1" in last_context
    assert "I shall win" not in last_context
    assert last_context.count("Welcome to Nim") == 1


@pytest.mark.parametrize(
    ("seat", "roles", "reward"),
    [(0, ["player0", "opponent"], 1), (1, ["opponent", "player1"], -1)],
)
def test_in_an_evaluation_the_model_has_one_seat_against_the_opponent(seat, roles, reward):
    rows = [{"seed": 0, "seat": seat}]
    (episode,) = play_rows(sampler(NIM_MOVES), rows, split="eval", task=NIM, inline=True)
    assert [call.role for call in episode.calls[:2]] == roles
    assert episode.reward == reward
    assert episode.logged[f"seat{seat}/won"] == episode.logged["won"] == (reward == 1)


def test_the_player_that_fills_its_context_loses():
    model = sampler(
        ["[0 1]", "[1 1] " + "and so on " * 300, "[0 1]"], max_tokens=4000, max_context=3000
    )
    (episode,) = play_rows(model, [{"seed": 0, "seat": 1}], task=NIM, inline=True)
    assert episode.logged["limit_reached"] == 1
    assert episode.role_rewards == {"player0": 1, "player1": -1}


def test_games_in_one_process_draw_as_each_would_alone():
    def games(seeds):
        model = sampler(lambda context: "[roll]")
        rows = [{"seed": seed} for seed in seeds]
        played = play_rows(model, rows, task="textarena:PigDice-v0", max_turns=4, inline=True)
        return [tuple(shown(episode)) for episode in played]

    alone = [games([seed])[0] for seed in range(3)]
    assert len(set(alone)) == 3
    assert games(range(3)) == alone


def test_a_game_for_one_has_no_roles_and_is_won_by_the_games_own_rules():
    # The game's number is its first draw.
    number = random.Random(7).randint(1, 20)
    model = sampler([f"[{number % 20 + 1}]", f"[{number}]"])
    played = play_rows(model, [{"seed": "7"}], task="textarena:GuessTheNumber-v0", inline=True)
    assert outcomes(played) == [1]
    assert [call.role for call in played[0].calls] == ["", ""]


def test_a_forfeit_is_scored_also_in_a_game_that_gives_its_reason_as_the_reward():
    model = sampler(lambda context: "no idea")
    assert outcomes(play_rows(model, [{}], task="textarena:Countdown-v0", inline=True)) == [0]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"task": "textarena:Nim"}, "Did you mean 'Nim-v0'"),
        ({"task": "textarna:Nim-v0"}, "Did you mean 'textarena'"),
        ({"task": "textarena"}, "as in textarena:Nim-v0"),
        ({"task": "textarena:Wordle-v0"}, "nltk.downloader words"),
        ({"task": "textarena:Debate-v0"}, "OpenRouter"),
        ({"task_options": {"player": 2}}, "Did you mean 'players'"),
        ({"task_options": {"players": "two"}}, "task_options.players"),
        ({"task_options": {"players": 3}}, "has to be 2"),
        ({"task_options": {"name": "Chess-v0"}}, "no option 'name'"),
        ({"data": "catalogue:many"}, "number of rows"),
        ({"task": "gymnasium", "data": "catalogue:all"}, "made by a task"),
        ({"deterministic": True}, "opponent_plays=never"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(byte_model, changes, words, monkeypatch):
    monkeypatch.setattr(nltk.data, "path", [])
    monkeypatch.setattr(nltk, "download", lambda *_, **__: pytest.fail("It went to the network."))
    with pytest.raises(treadle.UserError, match=words):
        treadle.train(**brief_run(byte_model, NIM) | changes)
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_game_trains_resumes_and_is_scored_against_its_start_from_both_seats(byte_model):
    treadle.train(**brief_run(byte_model, NIM))
    run = treadle.resume("run", steps=2)
    assert not warned(run, "Changed since")

    trained_roles = {call["role"] for episode in episodes("run") for call in episode["calls"]}
    assert "opponent" not in trained_roles
    held_out = {call["role"] for episode in episodes("run", "eval") for call in episode["calls"]}
    assert "opponent" in held_out
    stored = tomllib.loads(Path("run/recipe.toml").read_text())
    assert stored["policies"] == {"opponent": {"frozen": True}}

    # Random weights make no valid move, so whoever begins forfeits.
    scores = treadle.evaluate("run", data="catalogue:4")
    assert (scores["log/seat0/won"], scores["log/seat1/won"], scores["reward"]) == (0, 1, 0)
    assert scores["role/opponent/reward"] == 0
    # The model makes no move in the games that the opponent begins.
    with closing(sqlite3.connect("run/episodes.db")) as database:
        query = "SELECT DISTINCT completion FROM episodes WHERE roles = '[\"opponent\"]'"
        assert database.execute(query).fetchall() == [("",)]


def test_given_settings_win_and_a_named_opponent_plays_in_training_too(byte_model):
    policies = {"opponent": {"past_of": "default"}}
    given = {"model": byte_model, "task": NIM, "data": "seeds:5", "max_turns": 3}
    recipe = with_picks(LanguageRecipe(**given, policies=policies)).recipe
    assert (recipe.data, recipe.max_turns, recipe.policies) == ("seeds:5", {0: 3}, policies)
    assert recipe.task_options == {"opponent_plays": "always"}


@pytest.mark.slow
def test_a_games_episodes_are_imitated_and_that_run_is_said_to_have_no_opponent(byte_model):
    settings = {"task": NIM, "max_tokens": 2, "inline": True, "pass_threshold": -1}
    treadle.rollout(byte_model, **settings, data="catalogue:2", samples=1, out="games.jsonl")
    imitating = {"algorithm": "sft", "data": "games.jsonl", "epochs": 1, "out": "run"}
    treadle.train(model=byte_model, **settings, **imitating)

    picked = plan_evaluation("run", {"data": "catalogue:2"}).picked
    assert picked.warnings == [AGAINST_ITSELF]


def test_a_mix_has_each_tasks_rows_and_room_for_all(settings, byte_model):
    digits = {"data": settings["data"], "reward": settings["reward"]}
    guess = {"task": "textarena:GuessTheNumber-v0", "eval_data": "catalogue:7"}
    tasks = {"digits": digits, "guess": guess}
    report = treadle.check(model=byte_model, tasks=tasks, holdout=0, inline=True)
    assert report["rows"] == {"train": 1008, "guess": 7}
    assert report["picked"]["max_tokens"] == LanguageRecipe().max_tokens
    assert report["rewards"]["guess: garbage"]["reward"] == 0


def test_a_remote_worker_plays_only_an_allowed_task_and_no_interpreter_of_the_runs(byte_model):
    task = "gem:game:GuessTheNumber-v0-easy"
    options = {"python": "/bin/sh", "instruction": "Guess."}
    recipe = LanguageRecipe(model=byte_model, task=task, task_options=options)
    described, _ = setup.describe(recipe, {byte_model: byte_model}, {})
    assert described["recipe"]["tasks"][""]["task_options"] == {"instruction": "Guess."}

    described["recipe"]["tasks"][""]["task_options"] = options
    sent = setup.WorkerSetup(settings=described, files={})
    with pytest.raises(treadle.UserError, match=f"add: --task {task}"):
        setup.recipe_from(sent, WorkerSettings())
    on_worker = setup.recipe_from(sent, WorkerSettings(task=[task]))
    assert on_worker.tasks[""]["task_options"] == {"instruction": "Guess."}
