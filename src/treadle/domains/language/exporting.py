"""Writes a language model anew: merged for transformers or llama.cpp, or the adapter alone."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.config.files import StrPath
from treadle.console.terminal import Terminal
from treadle.domains.domain_type import ExportOptions
from treadle.domains.language.evaluation import held_out_sets, score_in_its_run
from treadle.domains.language.model_card import ExportScore, LanguageCard
from treadle.domains.language.model_names import model_files, model_name
from treadle.domains.language.usage import usage_of
from treadle.errors import RunFailed, UserError, require
from treadle.runtime.groups import Metrics
from treadle.runtime.settings import user_path
from treadle.runtime.storage import atomic
from treadle.runtime.storage.folder import RunFolder, run_of

# These import torch, which is slow.
if TYPE_CHECKING:
    from treadle.lm.model.loading import Model, ModelFiles

TRANSFORMERS = "transformers"
GGUF = "gguf"
# Each format's dtypes. The first is its default.
DTYPES = {
    TRANSFORMERS: ("float32", "bfloat16", "float16"),
    GGUF: ("float16", "q8_0", "bfloat16", "float32"),
}


def export_model(model: StrPath, out: StrPath | None, options: ExportOptions) -> Path:
    """Write a model into a new folder. With `score`, say what any rounding has cost it."""
    if out is None or options.encoder:
        raise UserError(
            f"{model} is not a control run, so exporting it takes --out DIR, and no encoder."
        )
    out = user_path(out)
    dtype = _checked_dtype(options)
    if not RunFolder(out).is_empty():
        raise UserError(f"{out} is not an empty folder. Choose a new or empty folder.")
    name = _source(model, options)

    writer_class = _GgufWriter if options.format == GGUF else _Writer
    writer = writer_class(name, dtype, adapter=options.adapter)
    folder = out.resolve()
    with atomic.new_folder(folder, f".{folder.name}.draft") as draft:
        card = writer.write(draft)
        card.write(draft, folder.name)

    usage = usage_of(out)
    if options.adapter and usage and usage.quantize in ("4bit", "8bit"):
        Terminal().warn(
            f"This adapter was trained on a base with quantize {usage.quantize}. Other programs "
            "load it on the unquantised base, where it scores differently. For those, export it "
            "merged."
        )
    if card.is_rounded and options.score:
        card.write(folder, folder.name, _compare_scores(writer, out))
    return out


def _checked_dtype(options: ExportOptions) -> str:
    """Return the dtype to write, once it is known to go with the format."""
    format_name = options.format or TRANSFORMERS
    if format_name not in DTYPES:
        raise UserError(f"format cannot be {format_name!r}. Choose from {', '.join(DTYPES)}.")
    dtypes = DTYPES[format_name]
    dtype = (options.dtype or dtypes[0]).lower()
    if dtype not in dtypes:
        hint = f" {dtype} needs --format gguf." if dtype in DTYPES[GGUF] else ""
        raise UserError(f"dtype cannot be {dtype!r}. Choose from {', '.join(dtypes)}.{hint}")
    if format_name == GGUF and options.adapter:
        raise UserError("A GGUF export has the adapter merged in. Remove --adapter.")
    if format_name == GGUF:
        require("gguf", "Exporting as GGUF")
    return dtype


def _source(model: StrPath, options: ExportOptions) -> str:
    """Return the name of the model or the adapter that is to be written."""
    if not options.adapter:
        return model_name(os.fspath(model))
    run = RunFolder(user_path(model))
    name = model_name(os.fspath(run.adapter if run.adapter.is_dir() else model))
    files = model_files(name)
    if not files.adapter:
        raise UserError(
            f"{model} has no adapter: all its weights were trained. Export it without --adapter."
        )
    if options.is_for_hub and Path(files.base).is_dir():
        raise UserError(
            f"The adapter's base is the folder {files.base}, which nobody can load from the Hub. "
            "Push the model without --adapter."
        )
    return name


class _Writer:
    """Writes a model as a folder for transformers, or its adapter as one for peft."""

    def __init__(self, name: str, dtype: str, *, adapter: bool) -> None:
        self.name = name
        self.dtype = dtype
        self._adapter = adapter
        self._files: ModelFiles = model_files(name)
        self._usage = usage_of(name)

    def write(self, folder: Path) -> LanguageCard:
        """Write all but the card into an empty folder, and return the card."""
        # These are slow to import.
        import torch

        from treadle.lm.model.rounding import StochasticRounding
        from treadle.lm.model.saving import save_adapter, save_merged
        from treadle.lm.model.usage_files import save_usage

        files = self._files
        rounding = StochasticRounding()
        save = save_adapter if self._adapter else save_merged
        dtype = getattr(torch, self.dtype)
        save(self._load(), files.processor_or_tokenizer, folder, dtype, rounding)
        usage = self._usage
        if usage:
            is_rounded = rounding.has_changed_a_weight
            has_new_weights = files.adapter or is_rounded or dtype == torch.bfloat16
            if has_new_weights and not self._adapter:
                usage = usage.needing(dtype)
            save_usage(folder, usage, files)
        return self._card(is_rounded=rounding.has_changed_a_weight)

    @contextmanager
    def as_model_folder(self, out: Path) -> Iterator[Path]:
        """Yield a folder that Treadle can score, with the weights of the export in `out`."""
        yield out

    def scoring_advice(self, out: Path) -> str:
        """Say how the user can score the export."""
        return f"To score it: treadle eval {out} --data FILE --reward NAME"

    def _load(self) -> "Model":
        import torch

        from treadle.lm.model.pretrained import rewrites_its_base

        files = self._files
        # The weights are only read, and are made float32 a part at a time.
        exact_dtype = files.stored_dtype
        if files.adapter and rewrites_its_base(files.adapter):
            exact_dtype = torch.float32
        return files.load(torch.device("cpu"), exact_dtype, may_map=True)

    def _card(self, *, is_rounded: bool, gguf_name: str | None = None) -> LanguageCard:
        return LanguageCard(
            source=self.name,
            base=self._files.base,
            usage=self._usage,
            dtype=self.dtype,
            is_adapter=self._adapter,
            has_vision=self._files.processor is not None,
            gguf_name=gguf_name,
            is_rounded=is_rounded,
        )


class _GgufWriter(_Writer):
    """Writes a model as a GGUF file with a Modelfile."""

    def __init__(self, name: str, dtype: str, *, adapter: bool) -> None:
        # This imports an optional package.
        from treadle.lm.gguf.writing import GgufExport

        super().__init__(name, dtype, adapter=adapter)
        self._export = GgufExport(self._files, self._usage, dtype)

    def write(self, folder: Path) -> LanguageCard:
        is_rounded = self._export.write(self._load(), folder, Terminal().warn)
        return self._card(is_rounded=is_rounded, gguf_name=self._export.file_name)

    @contextmanager
    def as_model_folder(self, out: Path) -> Iterator[Path]:
        import torch

        from treadle.lm.model.usage_files import save_usage

        # A model that ran in bfloat16 may be too large to score in float32.
        is_bfloat16 = self._files.stored_dtype == torch.bfloat16 and not self._files.adapter
        dtype = torch.bfloat16 if is_bfloat16 else torch.float32
        # The system's temporary folder may be small, or be held in memory.
        with tempfile.TemporaryDirectory(prefix=".scoring-", dir=out) as scratch:
            folder = Path(scratch)
            self._export.read_back(out, folder, dtype)
            if self._usage:
                save_usage(folder, self._usage.needing(dtype), self._files)
            yield folder

    def scoring_advice(self, out: Path) -> str:
        # Without the run, the evaluation would pick a system prompt of its own.
        return (
            "To score it, start llama-server, and run: treadle eval RUN --data FILE "
            "--base-url http://127.0.0.1:8080/v1 --provider-model gguf"
        )


def _compare_scores(writer: _Writer, out: Path) -> list[ExportScore]:
    """Score both the model and its export, since the rows or the reward may have changed.

    The export is whole by now, so a score that cannot be had is no failure of the command.
    """
    terminal = Terminal()
    name = writer.name
    dtype = writer.dtype
    not_scored = f"Rounding to {dtype} changed the weights, and the export has not been scored"
    advice = writer.scoring_advice(out)
    origin = run_of(Path(name))
    if origin is None:
        terminal.warn(
            f"{not_scored}: {name} is not in a run folder, so it brings no held-out rows. {advice}"
        )
        return []
    run, policy = origin
    sets = held_out_sets(run)
    if not sets:
        terminal.warn(f"{not_scored}: the run has no held-out rows. {advice}")
        return []

    scores = []
    with writer.as_model_folder(out.resolve()) as exported:
        for title, settings in sets.items():
            rows = "held-out rows"
            if len(sets) > 1:
                rows += f" ({title})"
            try:
                before = score_in_its_run(name, run, policy, settings)
                # The export computes in the dtype that it will be served in, not in the run's.
                after = score_in_its_run(str(exported), run, policy, settings | {"dtype": "auto"})
            except (UserError, RunFailed) as error:
                terminal.warn(f"{not_scored} on the run's {rows}. {error}\n{advice}")
                continue
            if before.get("trained_rows"):
                rows = rows.replace("held-out", "training")
            scores.append(ExportScore(f"{before['rows']:,} {rows}", before, after))
            terminal.say(
                f"Reward on {scores[-1].rows}: {_describe_reward(before)} before, "
                f"{_describe_reward(after)} with {dtype} weights."
            )
    return scores


def _describe_reward(result: Metrics) -> str:
    text = f"{result['reward']:.3f}"
    excluded = result["rows"] - result["scored_rows"]
    if excluded:
        text += f" ({excluded:,} excluded)"
    return text
