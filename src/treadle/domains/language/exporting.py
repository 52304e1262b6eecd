"""Writes a language model anew: merged for plain transformers, or the adapter alone."""

import os
from pathlib import Path

from treadle.config.files import StrPath
from treadle.console.terminal import Terminal
from treadle.domains.domain_type import ExportOptions
from treadle.domains.language.evaluation import held_out_sets, score_in_its_run
from treadle.domains.language.model_names import model_files, model_name
from treadle.domains.language.usage import usage_of
from treadle.errors import RunFailed, UserError
from treadle.runtime.groups import Metrics
from treadle.runtime.settings import user_path
from treadle.runtime.storage import atomic
from treadle.runtime.storage.folder import RunFolder, run_of

DTYPES = ("float32", "bfloat16", "float16")


def export_model(model: StrPath, out: StrPath | None, options: ExportOptions) -> Path:
    """Write a model into a new folder. With `score`, say what any rounding has cost it."""
    if out is None or options.encoder:
        raise UserError(
            f"{model} is not a control run, so exporting it takes --out DIR, and no encoder."
        )
    out = user_path(out)
    adapter = options.adapter
    dtype = options.dtype
    if dtype not in DTYPES:
        raise UserError(f"dtype cannot be {dtype!r}. Choose from {', '.join(DTYPES)}.")
    if not RunFolder(out).is_empty():
        raise UserError(f"{out} is in use. Choose a new or empty folder.")
    run = RunFolder(user_path(model))
    source = model
    if adapter and run.adapter.is_dir():
        source = run.adapter
    name = model_name(os.fspath(source))
    if adapter and not model_files(name).adapter:
        raise UserError(
            f"{model} has no adapter: all its weights were trained. Export it without --adapter."
        )

    lost_precision = _write(name, out.resolve(), adapter=adapter, dtype=dtype)
    usage = usage_of(out)
    if adapter and usage and usage.quantize in ("4bit", "8bit"):
        Terminal().warn(
            f"This adapter was trained on a base with quantize {usage.quantize}. Other programs "
            "load it on the unquantised base, where it scores differently. For those, export it "
            "merged."
        )
    if lost_precision and options.score:
        _compare_scores(name, out, dtype)
    return out


def _write(name: str, out: Path, *, adapter: bool, dtype: str) -> bool:
    """Write the model, and return whether any weight had to be rounded."""
    # These are slow to import.
    import torch

    from treadle.lm.model.pretrained import rewrites_its_base
    from treadle.lm.model.rounding import StochasticRounding
    from treadle.lm.model.saving import save_adapter, save_merged
    from treadle.lm.model.usage_files import save_usage

    files = model_files(name)
    usage = usage_of(name)
    # The weights are only read, and are made float32 a part at a time.
    exact_dtype = files.stored_dtype
    if files.adapter and rewrites_its_base(files.adapter):
        exact_dtype = torch.float32
    loaded = files.load(torch.device("cpu"), exact_dtype, may_map=True)
    rounding = StochasticRounding()
    save = save_adapter if adapter else save_merged
    with atomic.new_folder(out, f".{out.name}.draft") as draft:
        save(loaded, files.processor_or_tokenizer, draft, getattr(torch, dtype), rounding)
        if usage:
            has_new_weights = files.adapter or rounding.has_changed_a_weight or dtype == "bfloat16"
            if has_new_weights and not adapter:
                usage = usage.needing(dtype)
            save_usage(draft, usage, files)
    return rounding.has_changed_a_weight


def _compare_scores(name: str, out: Path, dtype: str) -> None:
    """Score both the model and its export, since the rows or the reward may have changed.

    The export is whole by now, so a score that cannot be had is no failure of the command.
    """
    terminal = Terminal()
    not_scored = f"Rounding to {dtype} changed the weights, and the export has not been scored"
    advice = f"To score it: treadle eval {out} --data FILE --reward NAME"
    origin = run_of(Path(name))
    if origin is None:
        terminal.warn(
            f"{not_scored}: {name} is not in a run folder, so it brings no held-out rows. {advice}"
        )
        return
    run, policy = origin
    sets = held_out_sets(run)
    if not sets:
        terminal.warn(f"{not_scored}: the run has no held-out rows. {advice}")
    for title, settings in sets.items():
        rows = "held-out rows"
        if len(sets) > 1:
            rows += f" ({title})"
        try:
            before = score_in_its_run(name, run, policy, settings)
            # The export computes in the dtype that it will be served in, whatever the run's was.
            after = score_in_its_run(str(out.resolve()), run, policy, settings | {"dtype": "auto"})
        except (UserError, RunFailed) as error:
            terminal.warn(f"{not_scored} on the run's {rows}. {error}\n{advice}")
        else:
            if before.get("trained_rows"):
                rows = rows.replace("held-out", "training")
            scores = (
                f"{_describe_reward(before)} before, {_describe_reward(after)} with {dtype} weights"
            )
            terminal.say(f"Reward on {before['rows']:,} {rows}: {scores}.")


def _describe_reward(result: Metrics) -> str:
    text = f"{result['reward']:.3f}"
    excluded = result["rows"] - result["scored_rows"]
    if excluded:
        text += f" ({excluded:,} excluded)"
    return text
