"""Writes a control policy as ONNX or as C."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.config.files import StrPath
from treadle.console.terminal import Terminal
from treadle.control.costs import CostEvidence
from treadle.control.initial_action import INITIAL_ACTION
from treadle.domains.control.finding import SavedPolicy
from treadle.domains.control.model_card import write_policy_card
from treadle.errors import UserError, require
from treadle.runtime.settings import user_path
from treadle.runtime.storage.export import is_c_export
from treadle.runtime.storage.folder import RunFolder, read_record
from treadle.tasks.settings import Function

if TYPE_CHECKING:
    from treadle.control.policy import Policy

# Each is also its files' suffix. The first is the default.
FORMATS = ("onnx", "c")


def signature(path: Path) -> str:
    """Return lines that say what an exported file takes and gives."""
    if path.suffix == ".c":
        return _c_signature(path)
    return _onnx_signature(path)


def _c_signature(path: Path) -> str:
    """Return the file's opening comment, without its first line."""
    comment, _, _ = path.read_text("utf-8").partition("\n */")
    _, *lines = comment.split("\n")
    return "\n".join(line.replace(" *", " ", 1).rstrip() for line in lines)


def _onnx_signature(path: Path) -> str:
    # The first is optional, and the second is slow to import.
    import onnxruntime

    from treadle.control.ranges import Signal, listing

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    lines = []
    for kind, tensors in (("input", session.get_inputs()), ("output", session.get_outputs())):
        numbers_by_tensor = json.loads(metadata.get(f"{kind}s", "{}"))
        for tensor in tensors:
            shape = ", ".join(map(str, tensor.shape))
            lines.append(f"  {kind:6} {tensor.name}: {tensor.type} [{shape}]")
            signals = [Signal(**fields) for fields in numbers_by_tensor.get(tensor.name, [])]
            lines += [f"{'':9}{line}" for line in listing(signals)]
    if INITIAL_ACTION in metadata:
        lines.append(f"  In training, episodes started from the action {metadata[INITIAL_ACTION]}.")
    return "\n".join(lines)


def export_policy(
    saved: SavedPolicy, out: StrPath | None, encoder: Function | None, format_name: str | None
) -> Path:
    """Write each policy as a file. Return the file, or the folder if there are several.

    A new or empty folder also gets a model card.
    """
    target = user_path(out) if out else saved.model_folder
    is_one_file = bool(out) and target.suffix[1:] in FORMATS
    format_name = _checked_format(format_name, target if is_one_file else None)
    policy = saved.read(encoder).policy()
    warning = _over_limit_warning(saved)
    write = _writer(format_name, policy, warning)
    if is_one_file:
        paths = _only_path(list(policy.teams), target)
    else:
        stems = {name: re.sub(r"[^\w-]", "_", name) for name in policy.teams}
        paths = {name: target / f"{stem}.{format_name}" for name, stem in stems.items()}
    for path in paths.values():
        # Only earlier exports in the model's own folder are replaced.
        is_replaced = not out and (format_name == "onnx" or is_c_export(path))
        if path.exists() and not is_replaced:
            raise UserError(f"{path} exists already. Choose another --out.")
    has_own_folder = not is_one_file and RunFolder(target).is_empty()

    for name, path in paths.items():
        with tempfile.TemporaryDirectory() as scratch:
            # The names in a C file follow the file's own.
            draft = Path(scratch, path.name)
            write(policy.actors[name], policy.teams[name], draft, policy.ranges[name])
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(draft, path)
    if has_own_folder:
        write_policy_card(saved, target, {path.name: signature(path) for path in paths.values()})
    if warning:
        with Terminal() as terminal:
            terminal.warn(warning)
    if len(paths) > 1:
        return target
    (path,) = paths.values()
    return path


def _over_limit_warning(saved: SavedPolicy) -> str:
    """Return a warning if the policy broke its cost limit in its test episodes, or nothing."""
    cost = CostEvidence.of(saved.recipe.get("cost_limit"), read_record(saved.model_folder))
    if cost and not cost.is_within_limit:
        return f"{cost.in_words()} Do not deploy it."
    return ""


def _checked_format(format_name: str | None, file: Path | None) -> str:
    """Return the format that was asked for, by its name or by the suffix of the file to write."""
    if format_name not in (None, *FORMATS):
        raise UserError("A control policy is exported as ONNX or C. Use --format onnx or c.")
    if file is None:
        return format_name or FORMATS[0]
    if format_name and file.suffix != f".{format_name}":
        raise UserError(f"The format is {format_name}, so --out must end in .{format_name}.")
    return file.suffix[1:]


def _writer(format_name: str, policy: "Policy", warning: str) -> Callable[..., None]:
    """Return what writes one actor, or raise `UserError` if any of them cannot be written."""
    # These are slow to import, and those of ONNX are optional.
    if format_name == "c":
        from treadle.control.c_export.network import refuse_unless_dense
        from treadle.control.c_export.writing import write_c

        for actor in policy.actors.values():
            refuse_unless_dense(actor, policy.settings.algorithm)
        return partial(write_c, warning=warning)

    for package in ("onnx", "onnxscript", "onnxruntime"):
        require(package, "Exporting a control policy")
    from treadle.control.onnx_export import write_onnx

    return write_onnx


def _only_path(names: list[str], file: Path) -> dict[str, Path]:
    if len(names) > 1:
        raise UserError(
            f"There are {len(names)} policies, and each gets a file. Give --out a folder."
        )
    return dict.fromkeys(names, file)
