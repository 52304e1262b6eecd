"""The README.md of an exported language model: its data, recipe and scores, and how to use it."""

import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from treadle.config.files import FROM_PYTHON, read_recipe
from treadle.config.layers import without_preset
from treadle.config.paths import tables_in
from treadle.config.private_paths import data_files
from treadle.config.recipe import LanguageRecipe
from treadle.console.text import count, format_number
from treadle.domains.language.held_out import EVAL
from treadle.domains.language.storing import ROW_COUNTS
from treadle.domains.model_card import (
    code_block,
    plain,
    recipe_section,
    table,
    with_interval,
    without_folder,
    write_card,
)
from treadle.lm.model.usage import Usage
from treadle.lm.settings import GroupSettings, LearnerSettings, StrategySettings
from treadle.runtime.groups import TRAIN, VALIDATION, Metrics
from treadle.runtime.storage.folder import ModelOrigin, RunFolder, run_of
from treadle.tasks.prompt_templates import parse_template

SHOWN_SETTINGS = {
    *LearnerSettings.model_fields,
    *StrategySettings.model_fields,
    *GroupSettings.model_fields,
    *("steps", "seed", "staleness", "keep_best", "holdout", "eval", "dtype", "quantize"),
    *("system", "chat_template_kwargs", "plain_text", "max_tokens", "stop"),
    *("prompt_column", "prompt_template", "answer_column", "tasks", "policies", "roles"),
    *("reward", "reward_weights", "reward_options", "task", "task_options", "max_turns"),
}
SPLIT_NAMES = {TRAIN: "training", VALIDATION: "validation", EVAL: "test"}
HUB_MODEL = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


class ExportScore(NamedTuple):
    """How a model and its export scored on one of the run's sets."""

    rows: str  # in words
    original: Metrics
    exported: Metrics


@dataclass(frozen=True)
class LanguageCard:
    """What a card says of one export."""

    source: str  # the model or the adapter that was exported, as `model_name` returns it
    base: str  # the model that an adapter is put on
    usage: Usage | None
    dtype: str
    is_adapter: bool
    has_vision: bool
    gguf_name: str | None
    is_rounded: bool

    def write(self, folder: Path, title: str, scores: Sequence[ExportScore] = ()) -> None:
        """Write the card into the export's folder."""
        runs = list(_runs_behind(self.source))
        start = _start_of(runs[-1]) if runs else self.base
        blocks = [self._introduction(runs, start)]
        if self.usage and self.usage.labels:
            labels = ", ".join(map(plain, self.usage.labels))
            blocks.append(f"It is a classifier. It answers a text with one of these: {labels}.")
        if runs:
            fields = {key: LanguageRecipe.model_fields[key] for key in SHOWN_SETTINGS}
            blocks += [
                "## Scores",
                *_scores_of_run(runs[0]),
                *self._scores_of_export(scores),
                "## Data",
                *map(_data_of_run, reversed(runs)),
                recipe_section(without_preset(read_recipe(runs[0].run.recipe)), fields),
            ]
        blocks += ["## How to use it", *self._instructions()]
        write_card(folder, title, self._front_matter(start), blocks)

    def _front_matter(self, start: str) -> dict[str, Any]:
        library = "transformers"
        if self.gguf_name:
            library = "gguf"
        elif self.is_adapter:
            library = "peft"
            start = self.base
        return {
            "base_model": start if HUB_MODEL.fullmatch(start) else None,
            "library_name": library,
            "pipeline_tag": "image-text-to-text" if self.has_vision else "text-generation",
            "tags": ["treadle", *(["lora"] if self.is_adapter else [])],
        }

    def _introduction(self, runs: Sequence[ModelOrigin], start: str) -> str:
        kind = "a language model"
        if self.is_adapter:
            kind = "a LoRA adapter"
        opening = f"This is {kind} with {self.dtype} weights."
        if not runs:
            return (
                f"{opening} It was exported from {plain(without_folder(self.source))}, which is "
                "not in a run folder, so its data, recipe and scores are not known."
            )
        step = runs[0].run.model_metrics().get("step")
        text = f"{opening} Treadle trained it from {plain(without_folder(start))}"
        return f"{text}, and it has the weights of step {step}."

    def _scores_of_export(self, scores: Sequence[ExportScore]) -> list[str]:
        if not self.is_rounded:
            return ["The export has exactly the weights of the run's model."]
        rounded = f"The export's weights were rounded to {self.dtype}"
        if not scores:
            return [f"{rounded}, and it has not been scored."]
        note = f"{rounded}, so both were scored again, with 95% intervals."
        if self.gguf_name:
            note += " Treadle did that with the weights from the file, and not in llama.cpp."
        rows = [(score.rows, _reward(score.original), _reward(score.exported)) for score in scores]
        return [note, table(["Rows", "The run's model", "This export"], rows)]

    def _instructions(self) -> list[str]:
        if self.gguf_name:
            blocks = [
                "With llama.cpp, in this folder:",
                code_block(shlex.join(llama_server_command(self.gguf_name, self.usage)), "sh"),
                "With Ollama:",
                code_block("ollama create my-model -f Modelfile\nollama run my-model", "sh"),
            ]
        else:
            blocks = [code_block(self._python_example(), "python")]
        if self.usage is None:
            return blocks

        if self.is_adapter and self.usage.quantize in ("4bit", "8bit"):
            blocks.append(
                f"It was trained and scored on a base with quantize {self.usage.quantize}. "
                "On the unquantised base, as in this example, it scores differently."
            )
        advice = "Send only the user's text. The files hold the prompt and the sampling settings."
        tasks = self.usage.tasks.values()
        templates = [task.prompt_template for task in tasks if task.prompt_template]
        if templates:
            shown = [code_block(template, "text") for template in dict.fromkeys(templates)]
            return [*blocks, "Build each message from the template of its task:", *shown]
        template = self.usage.prompt_template
        if template and not parse_template(template).has_one_column:
            return [*blocks, "Build each message from this template:", code_block(template, "text")]
        return [*blocks, advice]

    def _python_example(self) -> str:
        loader = "transformers.AutoModelForCausalLM"
        imports = "import transformers"
        if self.has_vision:
            loader = "transformers.AutoModelForImageTextToText"
        if self.is_adapter:
            imports = "import peft\nimport transformers"
        lines = [imports, "", 'name = "."  # this folder, or its name on the Hub']
        if self.is_adapter:
            lines += [
                f"base = {loader}.from_pretrained({without_folder(self.base)!r})",
                "model = peft.PeftModel.from_pretrained(base, name)",
            ]
        else:
            lines.append(f"model = {loader}.from_pretrained(name)")

        content = '"Your text"'
        reader = "AutoTokenizer"
        if self.has_vision:
            content = '[{"type": "text", "text": "Your text"}]'
            reader = "AutoProcessor"
        options = ""
        if self.usage and self.is_adapter:
            options += ", generation_config=transformers.GenerationConfig.from_pretrained(name)"
        if self.usage and self.usage.stop:
            tokenizer = "tokenizer.tokenizer" if self.has_vision else "tokenizer"
            options += f", stop_strings={list(self.usage.stop)!r}, tokenizer={tokenizer}"
        lines += [
            f"tokenizer = transformers.{reader}.from_pretrained(name)",
            f'messages = [{{"role": "user", "content": {content}}}]',
            "inputs = tokenizer.apply_chat_template(",
            "    messages, add_generation_prompt=True, tokenize=True, return_dict=True, "
            'return_tensors="pt"',
            ")",
            f"tokens = model.generate(**inputs{options})",
            'reply = tokens[0, inputs["input_ids"].shape[1] :]',
            "print(tokenizer.decode(reply, skip_special_tokens=True))",
        ]
        return "\n".join(lines)


def llama_server_command(gguf_name: str, usage: Usage | None) -> list[str]:
    """Return the command that serves a GGUF file, with the settings that the file cannot hold."""
    command = ["llama-server", "--model", gguf_name]
    if usage is None:
        return command
    command += ["--n-predict", str(usage.max_tokens)]
    for stop in usage.stop:
        # llama-server reads backslashes as escapes.
        command += ["--reverse-prompt", stop.replace("\\", "\\\\").replace("\n", "\\n")]
    return command


def _runs_behind(model: str) -> Iterator[ModelOrigin]:
    """Yield the run that wrote a model, then the run that wrote its start, and so on."""
    seen = set()
    while Path(model).is_absolute():
        folder = RunFolder(Path(model))
        origin = run_of(folder.model if folder.is_run() else folder.path)
        if origin is None or origin.run.path in seen:
            return
        seen.add(origin.run.path)
        yield origin
        model = _start_of(origin)


def _start_of(origin: ModelOrigin) -> str:
    stored = read_recipe(origin.run.recipe)
    policy = tables_in(stored, "policies").get(origin.policy, {})
    return str(policy.get("model", stored.get("model")))


def _scores_of_run(origin: ModelOrigin) -> list[str]:
    verdict = origin.run.verdict()
    blocks = [plain(verdict.get("message", ""))]
    if origin.run.state() != "finished":
        blocks.append("The run had not finished when this model was taken from it.")
    if origin.policy:
        blocks.append(f"This is the policy {plain(origin.policy)}. Scores are of the whole run.")
    if "after" not in verdict:
        record = origin.run.model_metrics()
        if record.get("eval_reward") is None:
            return [*blocks, "The run itself did not score this model."]
        score = format_number(record["eval_reward"])
        return [*blocks, f"The mean reward in the run's evaluation of this model was {score}."]

    figures = {
        "Before training": verdict["before"],
        "After training": verdict["after"],
        "Gain": verdict["gain"],
        "Always the commonest answer": verdict["baseline"],
    }
    rows = [
        (label, with_interval(figure["mean"], figure["interval"]))
        for label, figure in figures.items()
        if figure
    ]
    kind = "training row" if verdict["are_training_rows"] else "held-out row"
    blocks.append(table([f"On {count(verdict['rows'], kind)}", "Reward (95% interval)"], rows))
    if verdict["rows_chose_model"]:
        blocks.append("These rows also chose the model, so its score may be a little too high.")
    return blocks


def _reward(result: Metrics) -> str:
    return with_interval(result["reward"], result["intervals"]["reward"])


def _data_of_run(origin: ModelOrigin) -> str:
    """Return a paragraph that names a run's data, and counts its rows."""
    stored = read_recipe(origin.run.recipe)
    tables = [stored, *tables_in(stored).values()]

    def names(key: str) -> str:
        files = [name for settings in tables for name in data_files(settings.get(key))]
        return ", ".join(dict.fromkeys(map(_data_name, files)))

    subject = "The stage" if origin.run.is_earlier_stage else "The run"
    text = f"{subject} {plain(origin.run.path.name)} learned from {names('data') or 'unnamed rows'}"
    if names("eval_data"):
        text += f", and was scored on {names('eval_data')}"
    counts = [
        f"{number:,} for {plain(SPLIT_NAMES.get(split, split))}"
        for split, number in origin.run.metadata().get(ROW_COUNTS, {}).items()
    ]
    if not counts:
        return f"{text}."
    return f"{text}. Rows: {', '.join(counts)}."


def _data_name(name: str) -> str:
    if name.startswith(FROM_PYTHON):
        return "rows that were given in Python"
    return plain(without_folder(name))
