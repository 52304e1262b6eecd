"""Writes a control policy as ONNX."""

import re
import shutil
import tempfile
from pathlib import Path

from treadle.config.files import StrPath
from treadle.domains.control.finding import SavedPolicy
from treadle.domains.control.model_card import write_policy_card
from treadle.errors import UserError, require
from treadle.runtime.settings import user_path
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.settings import Function


def onnx_signature(path: Path) -> str:
    """Return the inputs and outputs of an ONNX file, one a line."""
    # This package is optional.
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    lines = []
    for kind, tensors in (("input", session.get_inputs()), ("output", session.get_outputs())):
        for tensor in tensors:
            shape = ", ".join(map(str, tensor.shape))
            lines.append(f"  {kind:6} {tensor.name}: {tensor.type} [{shape}]")
    return "\n".join(lines)


def export_policy(saved: SavedPolicy, out: StrPath | None, encoder: Function | None) -> Path:
    """Write each policy as an ONNX file. Return the file, or the folder if there are several.

    A new or empty folder also gets a model card.
    """
    for package in ("onnx", "onnxscript", "onnxruntime"):
        require(package, "Exporting a control policy")
    # This imports those optional packages.
    from treadle.control.onnx_export import write_onnx

    policy = saved.read(encoder).policy()
    target = user_path(out) if out else saved.model_folder
    paths = _file_paths(list(policy.teams), target)
    # Only files in the model's own folder are replaced.
    if out:
        for path in paths.values():
            if path.exists():
                raise UserError(f"{path} exists already. Choose another --out.")
    has_own_folder = target.suffix != ".onnx" and RunFolder(target).is_empty()

    for name, path in paths.items():
        with tempfile.TemporaryDirectory() as scratch:
            draft = Path(scratch, "draft.onnx")
            write_onnx(policy.actors[name], policy.teams[name], draft, policy.ranges[name])
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(draft, path)
    if has_own_folder:
        signatures = {path.name: onnx_signature(path) for path in paths.values()}
        write_policy_card(saved, target, signatures)
    if len(paths) > 1:
        return target
    (path,) = paths.values()
    return path


def _file_paths(names: list[str], target: Path) -> dict[str, Path]:
    """Return each policy's file. `target` is their folder, or the file of an only policy."""
    if target.suffix != ".onnx":
        return {name: target / (re.sub(r"[^\w-]", "_", name) + ".onnx") for name in names}
    if len(names) > 1:
        raise UserError(
            f"There are {len(names)} policies, and each gets a file. Give --out a folder."
        )
    return dict.fromkeys(names, target)
