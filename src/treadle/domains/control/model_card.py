"""The README.md of an exported control policy: its task, recipe and score, and how to use it."""

import sqlite3
from collections.abc import Mapping
from pathlib import Path

from treadle.algorithms.statistics import interval
from treadle.config.private_paths import data_files
from treadle.config.recipe import ControlRecipe
from treadle.console.text import count, format_number
from treadle.control.costs import CostEvidence
from treadle.control.settings import EnvSettings, NetworkSettings, UpdateSettings
from treadle.domains.control.finding import SavedPolicy
from treadle.domains.model_card import (
    code_block,
    plain,
    recipe_section,
    with_interval,
    without_folder,
    write_card,
)
from treadle.runtime.groups import VALIDATION
from treadle.runtime.metrics.ranking import LAST
from treadle.runtime.storage.folder import RunFolder, read_record

SHOWN_SETTINGS = {
    *UpdateSettings.model_fields,
    *NetworkSettings.model_fields,
    *EnvSettings.model_fields,
    *("steps", "seed", "staleness", "keep_best", "env_steps", "num_envs", "rollout_steps"),
    *("eval_env", "eval_env_args", "eval_episodes", "control_rate", "guide", "teacher"),
    *("max_action_change", "lags"),
}
FRONT_MATTER = {
    "pipeline_tag": "reinforcement-learning",
    "tags": ["treadle", "reinforcement-learning"],
}


def write_policy_card(saved: SavedPolicy, folder: Path, signatures: Mapping[str, str]) -> None:
    """Write the card into the export's folder. `signatures` describe its files, by name."""
    first_file = next(iter(signatures))
    is_onnx = first_file.endswith(".onnx")
    language = "ONNX" if is_onnx else "C"
    blocks = [f"This is a control policy that Treadle has trained, in {language}.", "## Scores"]
    blocks.append(_score(saved))
    if saved.recipe:
        fields = {key: ControlRecipe.model_fields[key] for key in SHOWN_SETTINGS}
        blocks += ["## Data", _data(saved), recipe_section(saved.recipe, fields)]

    listing = "\n".join(f"{name}\n{signature}" for name, signature in signatures.items())
    blocks += ["## How to use it", code_block(listing, "text")]
    front_matter = FRONT_MATTER
    if is_onnx:
        blocks.append(_onnx_example(first_file))
        front_matter = {"library_name": "onnx", **FRONT_MATTER}
    else:
        blocks.append("The comments at the top of the file say how to call it.")
    write_card(folder, folder.resolve().name, front_matter, blocks)


def _onnx_example(file_name: str) -> str:
    lines = [
        "import onnxruntime",
        "",
        f"session = onnxruntime.InferenceSession({file_name!r})",
        "# `inputs` has an array for each input, by its name. The first axis is the batch.",
        "action, *rest = session.run(None, inputs)",
    ]
    return code_block("\n".join(lines), "python")


def _score(saved: SavedPolicy) -> str:
    record = read_record(saved.model_folder)
    if record.get("eval_reward") is None:
        return "The run has no evaluation of this policy."
    episodes = int(record["eval_episodes"])
    returns = _logged_returns(saved, record["step"])
    text = f"Over {count(episodes, 'episode')}, the policy of step {record['step']} had a mean "
    # The run keeps only so many episodes.
    if len(returns) == episodes > 1:
        score = with_interval(record["eval_reward"], interval(returns))
        text += f"return of {score}, with its 95% interval."
    else:
        text += f"return of {format_number(record['eval_reward'])}."
    # A run that was stopped, or that Treadle 1.0 trained, has no verdict to tell.
    may_have_chosen = saved.recipe.get("keep_best") != LAST
    if RunFolder(saved.path).verdict().get("rows_chose_model", may_have_chosen):
        text += " The same evaluation chose this step, so the score may be a little too high."
    cost = CostEvidence.of(saved.recipe.get("cost_limit"), record)
    if cost:
        text += f" {cost.in_words()}"
    return text


def _logged_returns(saved: SavedPolicy, step: int) -> list[float]:
    """Return those of a step's evaluation, or none if the run's episodes cannot be read."""
    log = RunFolder(saved.path).episodes
    if not log.path.exists():
        return []
    try:
        tests = [episode for episode in log.evaluated(step) if episode.split != VALIDATION]
    except sqlite3.Error:
        return []
    return [episode.reward for episode in tests if episode.reward is not None]


def _data(saved: SavedPolicy) -> str:
    logs = [plain(without_folder(name)) for name in data_files(saved.recipe.get("data"))]
    sentences = []
    if logs:
        sentences.append(f"It learned from the logs in {', '.join(logs)}.")
    if saved.recipe.get("env"):
        sentences.append(f"Its environment is {plain(without_folder(str(saved.recipe['env'])))}.")
    env_steps = read_record(saved.model_folder).get("env_steps")
    if env_steps:
        sentences.append(f"It had taken {count(int(env_steps), 'step')} there.")
    return " ".join(sentences)
