"""Writes a model as a GGUF file with a Modelfile, and reads the file's weights back."""

import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import gguf
import torch

from treadle.lm.gguf.families import Architecture, refuse
from treadle.lm.gguf.modelfile import modelfile
from treadle.lm.gguf.prompts import Prompts
from treadle.lm.gguf.vocabulary import MOST_END_TOKENS, Vocabulary
from treadle.lm.gguf.weights import TYPES, Encoder, decode
from treadle.lm.model.loading import Model, ModelFiles
from treadle.lm.model.rounding import StochasticRounding
from treadle.lm.model.saving import merged_tensors, save_tensors
from treadle.lm.model.usage import Usage
from treadle.lm.templates.template import QUESTION

MODELFILE = "Modelfile"


class GgufExport:
    """One model's way into GGUF. Making it refuses, without reading a weight, what will not work.

    A model that no run has trained has no `usage`, and gets no sampling settings.
    """

    def __init__(self, files: ModelFiles, usage: Usage | None, dtype: str) -> None:
        self._files = files
        self._usage = usage
        self._dtype = dtype
        self._architecture = Architecture(files.config)
        self._prompts = Prompts(files, usage or Usage())
        sample = self._prompts.sample()
        if QUESTION not in sample:
            refuse("chat templates that do not take one user message as plain text")
        self._vocabulary = Vocabulary(
            files.tokenizer, files.config.vocab_size, files.end_tokens, sample
        )
        matrix_type, _ = TYPES[dtype]
        self.file_name = f"model-{matrix_type.name.lower()}.gguf"
        # transformers' name for each tensor that has been written, by the file's name for it.
        self._source_names: dict[str, str] = {}

    def write(self, model: Model, folder: Path, warn: Callable[[str], None]) -> bool:
        """Write both files into a folder, and return whether any weight had to be rounded."""
        encoder = Encoder(self._dtype)
        writer = gguf.GGUFWriter(folder / self.file_name, self._architecture.name)
        writer.add_file_type(encoder.file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        self._architecture.describe(writer)
        self._vocabulary.describe(writer)
        writer.add_chat_template(self._prompts.for_llama_cpp())
        if self._usage:
            _describe_sampling(writer, self._usage)

        # The tensors wait on the disk for the header, which lists them all. The writer's own
        # temporary file would lie in a folder that may be small, or be held in memory.
        with tempfile.SpooledTemporaryFile(max_size=1, dir=str(folder)) as waiting:
            writer.temp_file = waiting
            self._add_tensors(writer, model, encoder)
            try:
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_tensors_to_file()
            finally:
                writer.close()

        self._write_modelfile(folder, warn)
        self._warn_of_missing_stops(warn)
        return encoder.has_changed_a_weight

    def _add_tensors(self, writer: gguf.GGUFWriter, model: Model, encoder: Encoder) -> None:
        for name, tensor in self._architecture.extra_tensors().items():
            writer.add_tensor(name, tensor.numpy())
        for source_name, tensor in merged_tensors(model):
            name = self._architecture.tensor_name(source_name)
            self._source_names[name] = source_name
            data, stored_type = encoder(self._architecture.to_llama_cpp(source_name, tensor))
            writer.add_tensor(name, data, raw_dtype=stored_type)

    def _write_modelfile(self, folder: Path, warn: Callable[[str], None]) -> None:
        text = modelfile(
            self.file_name,
            self._files,
            self._usage or Usage(),
            added_start=self._vocabulary.added_start,
            settings=_ollama_settings(self._usage) if self._usage else {},
            warn=warn,
        )
        (folder / MODELFILE).write_text(text, encoding="utf-8", newline="")

    def _warn_of_missing_stops(self, warn: Callable[[str], None]) -> None:
        if self._usage and self._usage.stop:
            warn(
                "A GGUF file has no place for stop strings. Ollama gets them from the Modelfile. "
                "Start llama-server with the command in README.md, which has them."
            )
        left_out = self._vocabulary.end_tokens[MOST_END_TOKENS:]
        if left_out:
            texts = ", ".join(self._files.tokenizer.convert_ids_to_tokens(left_out))
            warn(f"A GGUF file holds three end tokens, so llama.cpp may not stop at {texts}.")

    def read_back(self, folder: Path, out: Path, dtype: torch.dtype) -> None:
        """Save the weights of the file that `write` made in `folder` as a transformers model."""
        stored = gguf.GGUFReader(folder / self.file_name).tensors
        rounding = StochasticRounding()

        def restore(tensor: gguf.ReaderTensor) -> tuple[str, torch.Tensor]:
            name = self._source_names[tensor.name]
            return name, rounding(self._architecture.from_llama_cpp(name, decode(tensor)), dtype)

        save_tensors(
            (restore(tensor) for tensor in stored if tensor.name in self._source_names), out
        )
        config = copy.deepcopy(self._files.config)
        config.dtype = dtype
        config.tie_word_embeddings = "lm_head.weight" not in self._source_names.values()
        # The base may have been stored in fewer bits.
        vars(config).pop("quantization_config", None)
        config.save_pretrained(out)
        self._files.tokenizer.save_pretrained(out)


def _describe_sampling(writer: gguf.GGUFWriter, usage: Usage) -> None:
    """Spell out each setting whose default in llama.cpp is not the run's."""
    writer.add_sampling_temp(usage.temperature)
    writer.add_sampling_top_k(usage.top_k)
    writer.add_sampling_top_p(usage.top_p)
    writer.add_sampling_min_p(0.0)
    writer.add_sampling_penalty_repeat(1.0)
    # By default it applies the temperature last, which makes top_p keep other tokens.
    writer.add_sampling_sequence("penalties;temperature;top_k;top_p;min_p")


def _ollama_settings(usage: Usage) -> dict[str, float]:
    return {
        "temperature": usage.temperature,
        "top_k": usage.top_k,
        "top_p": usage.top_p,
        "min_p": 0,
        "repeat_penalty": 1,
        "num_predict": usage.max_tokens,
    }
