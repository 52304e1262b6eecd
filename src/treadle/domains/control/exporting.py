"""Writes a control policy as ONNX."""

import re
import shutil
import tempfile
from pathlib import Path

from treadle.config.files import StrPath
from treadle.domains.control.finding import SavedPolicy
from treadle.errors import UserError, require
from treadle.runtime.settings import user_path
from treadle.tasks.settings import Function


def onnx_signature(path: Path) -> str:
    """What a program that loads the file gives and gets."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    ends = {"input ": session.get_inputs(), "output": session.get_outputs()}
    return "\n".join(
        f"  {kind} {end.name}: {end.type} [{', '.join(map(str, end.shape))}]"
        for kind in ends
        for end in ends[kind]
    )


def export_policy(saved: SavedPolicy, out: StrPath | None, encoder: Function | None) -> Path:
    """The file, or the folder that has one for each policy. Only those in the model's own folder are replaced."""
    for package in ("onnx", "onnxscript", "onnxruntime"):
        require(package, "Exporting a control policy")
    from treadle.control.onnx_export import write_onnx

    policy, target = saved.read(encoder).policy(), user_path(out) if out else saved.folder
    paths = {name: target / (re.sub(r"[^\w-]", "_", name) + ".onnx") for name in policy.teams}
    if target.suffix == ".onnx":
        if len(paths) > 1:
            raise UserError(
                f"There are {len(paths)} policies, and each gets a file. Give --out a folder."
            )
        paths = dict.fromkeys(paths, target)
    for path in paths.values() if out else ():
        if path.exists():
            raise UserError(f"{path} exists already. Choose another --out.")
    for name, path in paths.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_onnx(
                policy.actors[name], policy.teams[name], draft := Path(scratch, "draft.onnx")
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(draft, path)
    return path if len(paths) == 1 else target
