"""What a merge has beside its weights: one tokenizer, one processor and one usage, out of those of several models."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.domains.language.inputs import model_files
from treadle.domains.language.usage import Warn, usage_of
from treadle.errors import UserError
from treadle.lm.model.loading import ModelFiles
from treadle.lm.model.merged_usage import merged_usage
from treadle.lm.model.merging import Stored
from treadle.lm.model.usage_files import save_usage


class MergedCompanions:
    """Making one says where the models conflict, before any weights are written."""

    def __init__(self, models: Sequence[Stored], warn: Warn) -> None:
        usages = {model.name: usage_of(model.folder) for model in models}
        self._usages = {name: usage for name, usage in usages.items() if usage}
        self._usage = merged_usage(self._usages, warn) if self._usages else None

        has_tokenizer = [model for model in models if any(model.folder.glob("tokenizer*"))]
        self._files = {model.name: model_files(str(model.folder)) for model in has_tokenizer}
        self._compare_files(warn)

    def _compare_files(self, warn: Warn) -> None:
        names = list(self._files)
        for name in names[1:]:
            first, other = self._files[names[0]], self._files[name]
            if first.tokenizer.get_vocab() != other.tokenizer.get_vocab():
                raise UserError(
                    f"{names[0]} and {name} have different vocabularies, so they cannot be merged."
                )
            if first.tokenizer.chat_template != other.tokenizer.chat_template:
                warn(
                    f"{names[0]} and {name} have different chat templates. The merge has that of {names[0]}."
                )
            if _processor_settings(first) != _processor_settings(other):
                warn(
                    f"{names[0]} and {name} have different processor settings. The merge has those of {names[0]}."
                )

    def complete(self, folder: Path, finest: Stored) -> None:
        """Add to a folder that has the merged weights, in the dtype of `finest`."""
        if not self._files:
            return
        first = next(iter(self._files.values()))
        first.companion.save_pretrained(folder)
        if self._usage:
            end_tokens = frozenset[int]().union(
                *(files.end_tokens for files in self._files.values())
            )
            save_usage(
                folder, self._usage.needing(finest.dtype), replace(first, end_tokens=end_tokens)
            )

    def usages_as_json(self) -> dict[str, Any]:
        """Each model's own, so that a setting which lost in a conflict can still be looked up."""
        return {name: usage.model_dump(mode="json") for name, usage in self._usages.items()}


def _processor_settings(files: ModelFiles) -> Any:
    return json.loads(files.processor.to_json_string()) if files.processor else None
