"""Chooses what a merged model has beside its weights: one tokenizer, processor and usage."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from treadle.domains.language.model_names import model_files
from treadle.domains.language.usage import Warn, usage_of
from treadle.errors import UserError
from treadle.lm.model.loading import ModelFiles
from treadle.lm.model.merged_usage import merged_usage
from treadle.lm.model.merging import StoredModel
from treadle.lm.model.usage_files import save_usage


class MergedCompanions:
    """The files that go with a merge. Making it reports conflicts, before any weight is written."""

    def __init__(self, models: Sequence[StoredModel], warn: Warn) -> None:
        usages = {model.name: usage_of(model.folder) for model in models}
        self._usages = {name: usage for name, usage in usages.items() if usage}
        self._usage = None
        if self._usages:
            self._usage = merged_usage(self._usages, warn)

        with_tokenizer = [model for model in models if any(model.folder.glob("tokenizer*"))]
        self._files = {model.name: model_files(str(model.folder)) for model in with_tokenizer}
        names = list(self._files)
        for name in names[1:]:
            self._compare(names[0], name, warn)

    def _compare(self, first_name: str, other_name: str, warn: Warn) -> None:
        first = self._files[first_name]
        other = self._files[other_name]
        both = f"{first_name} and {other_name}"
        if first.tokenizer.get_vocab() != other.tokenizer.get_vocab():
            raise UserError(f"{both} have different vocabularies, so they cannot be merged.")
        if first.tokenizer.chat_template != other.tokenizer.chat_template:
            warn(f"{both} have different chat templates. The merge has that of {first_name}.")
        if _processor_settings(first) != _processor_settings(other):
            warn(f"{both} have different processor settings. The merge has those of {first_name}.")

    def write(self, folder: Path, finest: StoredModel) -> None:
        """Add the files to a folder that has the merged weights, in the dtype of `finest`."""
        if not self._files:
            return
        first = next(iter(self._files.values()))
        first.processor_or_tokenizer.save_pretrained(folder)
        if self._usage:
            end_tokens: frozenset[int] = frozenset()
            for files in self._files.values():
                end_tokens |= files.end_tokens
            usage = self._usage.needing(finest.dtype)
            save_usage(folder, usage, replace(first, end_tokens=end_tokens))

    def usages_as_json(self) -> dict[str, Any]:
        """Return each model's usage, so that a setting which lost a conflict can be looked up."""
        return {name: usage.model_dump(mode="json") for name, usage in self._usages.items()}


def _processor_settings(files: ModelFiles) -> Any:
    if not files.processor:
        return None
    return json.loads(files.processor.to_json_string())
