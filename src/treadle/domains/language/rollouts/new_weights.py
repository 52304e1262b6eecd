"""Takes new weights from a folder that a client names, and nothing from it that could run code.

A model's configuration can name modules and kernels to import, and files to unpickle. So the
loaders never see the folder. They get a temporary one, with links to its safetensors files, the
configuration that the server started with, and those of an adapter's settings that are known.
"""

import copy
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors

from treadle.domains.language.build import ModelPlan
from treadle.errors import UserError
from treadle.lm.model import pretrained
from treadle.lm.model.loading import Model, ModelFiles

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
MAX_CONFIG_BYTES = 2**20
# The settings of a LoRA adapter that say only where its matrices are and how they are scaled.
ADAPTER_SETTINGS = (
    "r",
    "lora_alpha",
    "rank_pattern",
    "alpha_pattern",
    "use_rslora",
    "use_dora",
    "bias",
    "lora_bias",
    "fan_in_fan_out",
    "target_modules",
    "exclude_modules",
    "modules_to_save",
    "layers_to_transform",
    "layers_pattern",
    "task_type",
)
# These change nothing in what a saved adapter computes.
IGNORED_ADAPTER_SETTINGS = (
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "lora_dropout",
    "auto_mapping",
    "peft_version",
)


@contextmanager
def with_new_weights(plan: ModelPlan, folder: Path) -> Iterator[ModelPlan]:
    """Yield the plan of the same model with a folder's weights. It is to be loaded in the block."""
    if not folder.is_dir():
        raise UserError(f"path: the server has no folder {folder}.")
    with tempfile.TemporaryDirectory(prefix="treadle-weights-") as name:
        links = Path(name)
        new_plan = copy.copy(plan)
        try:
            if (folder / ADAPTER_CONFIG).is_file():
                new_plan.files = _link_adapter(plan.files, folder, links)
            else:
                new_plan.files = _link_model(plan.files, folder, links)
            yield new_plan
        except UserError as error:
            raise UserError(str(error).replace(name, str(folder))) from None


def refuse_unless_finite(model: Model, folder: Path) -> None:
    """Refuse weights that a trainer has ruined, since sampling would stop the server."""
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and not weight.isfinite().all():
            raise UserError(f"The tensor {name} in {folder} is not finite.")


def _link_model(files: ModelFiles, folder: Path, links: Path) -> ModelFiles:
    shards = sorted(path for path in folder.glob("model*.safetensors") if path.is_file())
    if not shards:
        raise _no_safetensors(folder, "model.safetensors")
    _refuse_other_sizes(files, folder)
    shard_of: dict[str, str] = {}  # by tensor
    for number, shard in enumerate(shards):
        link = links / f"model-{number}.safetensors"
        link.symlink_to(shard.resolve())
        with pretrained.explaining_errors(str(shard), "Wait until it is written whole."):
            names = safetensors.safe_open(shard, "pt").keys()
        if not shard_of.keys().isdisjoint(names):
            raise UserError(f"{folder} has the files of two saves. Save into an empty folder.")
        shard_of |= dict.fromkeys(names, link.name)
    index = {"metadata": {}, "weight_map": shard_of}
    (links / "model.safetensors.index.json").write_text(json.dumps(index))
    files.config.save_pretrained(links)
    return replace(files, base=str(links), revision=None, adapter=None, adapter_rank=0)


def _refuse_other_sizes(files: ModelFiles, folder: Path) -> None:
    """Refuse a model of another shape, since loading would pass over its extra layers."""
    if not (folder / "config.json").is_file():
        return
    own = files.config.to_dict()
    for key, value in _read_settings(folder / "config.json").items():
        is_size = type(value) is int and type(own.get(key)) is int and "token" not in key
        if is_size and value != own[key]:
            raise UserError(f"{folder} has {key} {value}, and the server's model has {own[key]}.")


def _link_adapter(files: ModelFiles, folder: Path, links: Path) -> ModelFiles:
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise _no_safetensors(folder, ADAPTER_WEIGHTS)
    path = folder / ADAPTER_CONFIG
    given = _read_settings(path)
    if not isinstance(given.get("r"), int):
        raise UserError(f"{path} gives no rank, so it is not that of a LoRA adapter.")
    base = str(given.get("base_model_name_or_path") or files.base)
    if Path(base).resolve() != Path(files.base).resolve() and base != files.base:
        raise UserError(
            f"{folder} is an adapter for {base}, and the server's base is {files.base}."
        )

    peft = pretrained.import_peft()
    defaults = peft.LoraConfig().to_dict()
    for key, value in given.items():
        is_known = key in ADAPTER_SETTINGS or key in IGNORED_ADAPTER_SETTINGS
        # Ways to start an adapter are of no account afterwards, unless they rewrite the base.
        is_plain_start = key == "init_lora_weights" and value in (True, False, "gaussian")
        if not (is_known or is_plain_start or value == defaults.get(key)):
            raise UserError(
                f"{path} sets {key}, and only plain LoRA adapters are loaded over HTTP. "
                "Merge it into its base, and send that."
            )
    kept = {key: given[key] for key in ADAPTER_SETTINGS if key in given}
    (links / ADAPTER_CONFIG).write_text(json.dumps(kept | {"peft_type": "LORA"}))
    (links / ADAPTER_WEIGHTS).symlink_to((folder / ADAPTER_WEIGHTS).resolve())
    return replace(files, adapter=str(links), adapter_rank=given["r"])


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            return dict(json.loads(file.read(MAX_CONFIG_BYTES)))
    except (OSError, ValueError, TypeError, RecursionError):
        raise UserError(f"{path} is not a configuration in JSON.") from None


def _no_safetensors(folder: Path, wanted: str) -> UserError:
    return UserError(
        f"{folder} has no {wanted}. Save the weights as safetensors, since no pickle is loaded."
    )
