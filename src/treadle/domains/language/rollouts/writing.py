"""Rolls out every row, and writes the episodes into a file.

The modules that sample import torch, which is slow. They are imported after the checks of the
settings, the rows and the rewards.
"""

import json
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from treadle.config.files import storable
from treadle.config.paths import tables_in, with_functions
from treadle.config.rollouts import RolloutSettings
from treadle.config.tasks import tasks_of
from treadle.console.progress import RowProgress
from treadle.console.terminal import Terminal
from treadle.console.text import count
from treadle.domains.language.fingerprints import rows_digest
from treadle.domains.language.image_files import ImageFiles
from treadle.domains.language.rollouts.episode_file import (
    SETTING_PREFIX,
    EpisodeFile,
    check_destination,
)
from treadle.domains.language.rollouts.planning import RolloutPlan, model_recipe
from treadle.domains.language.rollouts.rows import RolloutInputs
from treadle.domains.language.scoring import ROWS_PER_VERDICT
from treadle.errors import RunFailed, UserError
from treadle.lm.model.pins import pinning_models
from treadle.lm.settings import PromptSettings
from treadle.provenance.fingerprints import code_fingerprints, digest
from treadle.provenance.named_files import FileWatcher, data_files_of_code, file_digest
from treadle.runtime.groups import TRAIN
from treadle.runtime.security.redaction import masked, redact
from treadle.runtime.settings import omit, pick, user_path
from treadle.runtime.system.signals import StopRequest
from treadle.tasks.functions import name_of

if TYPE_CHECKING:
    from treadle.domains.language.rollouts.models import RolloutModels

# Beside those of the prompts, these settings change what a model samples.
MODEL_SETTINGS = ("dtype", "quantize", "processor_kwargs", "roles")
SHOWN_CHARACTERS = 80


def write_rollouts(plan: RolloutPlan) -> dict[str, Any]:
    """Write the episodes that the file lacks, and return what all of them came to."""
    if not plan.destination.out:
        raise UserError("Name a file for the episodes with --out FILE.jsonl, or pass --serve.")
    path = user_path(plan.destination.out)
    check_destination(path)
    with (
        Terminal() as terminal,
        pinning_models({}),
        closing(RolloutInputs(plan, terminal)) as inputs,
    ):
        terminal.show_activity("loading the model")
        from treadle.domains.language.rollouts.models import RolloutModels

        models = RolloutModels(model_recipe(inputs.recipe), {TRAIN: inputs.examples}, terminal.warn)
        fingerprints = _fingerprints(inputs, plan.settings) | {"model": models.fingerprint()}
        with closing(EpisodeFile(path, fingerprints, len(inputs.examples))) as file:
            resumed_rows = file.finished_rows
            started = time.perf_counter()
            if resumed_rows < len(inputs.examples):
                _add_missing_rows(file, inputs, models, plan.settings, fingerprints, terminal)

    result = {"path": path, **file.tally.as_json()}
    if result["reward"] is None:
        causes = ", ".join(f"{number} {cause}" for cause, number in result["excluded"].items())
        raise RunFailed(
            f"No episode could be scored ({causes}). {path} has their errors. "
            "Remove it before you try again."
        )
    return result | {"resumed_rows": resumed_rows, "seconds": time.perf_counter() - started}


def _add_missing_rows(
    file: EpisodeFile,
    inputs: RolloutInputs,
    models: "RolloutModels",
    settings: RolloutSettings,
    fingerprints: Mapping[str, str],
    terminal: Terminal,
) -> None:
    from treadle.domains.language.rollouts.records import EpisodeRecords
    from treadle.domains.language.rollouts.runner import RolloutRunner
    from treadle.lm.metrics.diagnoses import Diagnoses

    total = len(inputs.examples)
    watcher = FileWatcher(dict(inputs.recipe), terminal.warn)
    diagnoses = Diagnoses(
        terminal.warn,
        {TRAIN: inputs.examples},
        rows_per_step=ROWS_PER_VERDICT,
        is_task=inputs.code.is_task,
        already_said=models.plan.warnings_given,
    )
    with ExitStack() as stack:
        sampler, description = models.load(stack, terminal.say)
        records = EpisodeRecords(inputs, models, settings, fingerprints)
        runner = RolloutRunner(sampler, inputs, settings, records)
        stop_request = stack.enter_context(StopRequest(terminal.show_stopping))
        samples = count(settings.samples, "episode")
        terminal.say(f"Rolling out {count(total, 'row')}, {samples} each, with {description}")
        if file.finished_rows:
            terminal.say(f"Going on after the {count(file.finished_rows, 'row')} in {file.path}")
        progress = RowProgress(terminal, total, finished=file.finished_rows)
        missing_rows = (inputs.rows[number] for number in range(total) if not file.has_row(number))
        try:
            while file.finished_rows < total:
                while runner.has_room:
                    row = next(missing_rows, None)
                    if row is None:
                        break
                    runner.start(row, settings.samples, position=row.number, version=0)
                ended = runner.poll()
                # Ctrl-C may have reached the user's code too, and its failures are not to be kept.
                stop_request.check()
                for group, episodes in ended:
                    watcher.check()
                    file.add(episodes)
                    progress.show(file.finished_rows)
                    diagnoses.observe_group(group)
        except KeyboardInterrupt:
            terminal.say(
                f"Stopped after {file.finished_rows:,} of {count(total, 'row')}. "
                "Repeat the command to go on."
            )
            raise


def _fingerprints(inputs: RolloutInputs, settings: RolloutSettings) -> dict[str, str]:
    """Return a fingerprint of the data, of the task and of each setting."""
    recipe = inputs.recipe
    tasks = {
        name: omit(dict(task), ["data", "eval_data"]) for name, task in tasks_of(recipe).items()
    }
    task_parts = [_as_text({"tasks": tasks}), _as_text(code_fingerprints({"tasks": tasks}))]
    for name, file in sorted(data_files_of_code({"tasks": tasks}).items()):
        if file.is_read:
            task_parts += [name, file_digest(file.path)]

    values = pick(dict(recipe), [*PromptSettings.model_fields, *MODEL_SETTINGS])
    values |= omit(dict(settings), ["tasks"])
    policies = tables_in(dict(recipe), "policies")
    values["policies"] = {name: omit(table, ["model"]) for name, table in policies.items()}
    return {
        "data": rows_digest(inputs.examples, ImageFiles()),
        "task": digest(task_parts),
        **_setting_fingerprints(values),
    }


def _setting_fingerprints(values: Mapping[str, Any]) -> dict[str, str]:
    """Return each setting's value as text, or a digest of it, since every episode holds these."""
    fingerprints = {}
    for name, value in json.loads(_as_text(values)).items():
        text = redact(json.dumps(value))
        if len(text) > SHOWN_CHARACTERS:
            text = f"a long value ({digest([text])[:12]})"
        fingerprints[f"{SETTING_PREFIX}{name}"] = text
    return fingerprints


def _as_text(values: Mapping[str, Any]) -> str:
    """Return settings as text that has neither the path of any code nor a secret."""
    values = storable(with_functions(values, name_of))
    return json.dumps(masked(values), sort_keys=True, default=lambda value: type(value).__name__)
