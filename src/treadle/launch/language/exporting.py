"""Writes a language model anew: merged for plain transformers, or the adapter alone."""

import os
from pathlib import Path

from treadle.errors import UserError
from treadle.launch.language.inputs import model_files, model_name
from treadle.launch.recipe_file import StrPath
from treadle.runtime import atomic
from treadle.runtime.folder import RunFolder
from treadle.runtime.settings import user_path

DTYPES = ("float32", "bfloat16", "float16")


def export_model(model: StrPath, out: StrPath, *, adapter: bool, dtype: str) -> Path:
    out, run = user_path(out), RunFolder(user_path(model))
    if dtype not in DTYPES:
        raise UserError(f"dtype cannot be {dtype!r}. Choose from {', '.join(DTYPES)}.")
    if not RunFolder(out).is_empty():
        raise UserError(f"{out} is in use. Choose a new or empty folder.")
    name = model_name(os.fspath(run.adapter if adapter and run.adapter.is_dir() else model))

    import torch

    from treadle.lm.saving import save_adapter, save_merged

    files = model_files(name)
    if adapter and not files.adapter:
        raise UserError(f"{model} has no adapter: all its weights were trained. Export it without --adapter.")
    loaded = files.load(torch.device("cpu"), torch.float32)
    save = save_adapter if adapter else save_merged
    with atomic.new_folder(out.resolve(), f".{out.resolve().name}.draft") as draft:
        save(loaded, files.companion, draft, getattr(torch, dtype))
    return out
