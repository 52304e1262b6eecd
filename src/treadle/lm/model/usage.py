"""How a model was prompted and sampled when it was scored, which its folder keeps for later use."""

from pathlib import Path
from typing import Any, Literal

from pydantic import ConfigDict, Field, ValidationError

from treadle.errors import UserError
from treadle.lm.settings import MAX_TEMPERATURE, EvalSettings, PromptSettings, StopStrings
from treadle.runtime.settings import Settings
from treadle.tasks.settings import Template

USAGE_FILE = "treadle_config.json"
PROMPT_KEYS = ("system", "chat_template_kwargs", "plain_text", "stop")
COLUMN_KEYS = ("prompt_column", "prompt_template", "answer_column")
SAMPLING_KEYS = ("temperature", "top_p", "top_k")


class TaskUsage(Settings):
    """How the rows of one task of a mix were read."""

    model_config = ConfigDict(extra="ignore")

    prompt_column: str | None = None
    prompt_template: Template | None = None
    answer_column: str | None = None
    labels: list[str] = Field([])


class Usage(Settings):
    """The settings that a model was scored with, under their usual names.

    A model may come from anywhere, so nothing here may grant access to anything. That is why
    `image_hosts` is left out, and every reward that runs code or calls a server.
    """

    model_config = ConfigDict(extra="ignore")  # a later version may add fields

    system: str | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    plain_text: bool = False
    stop: StopStrings = Field([])
    max_tokens: int = Field(256, ge=1)
    temperature: float = Field(1.0, ge=0, le=MAX_TEMPERATURE)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=0)
    dtype: Literal["float32", "bfloat16"] = "bfloat16"
    """The coarsest dtype that the model can compute in without losing a part of what it learned."""
    quantize: Literal["4bit", "8bit", "none"] | None = None
    """How the base was quantised in training. An adapter is loaded on such a base again."""
    prompt_column: str | None = None
    prompt_template: Template | None = None
    answer_column: str | None = None
    labels: list[str] = Field([])
    reward: list[Literal["exact", "f1", "json", "math"]] = Field([])
    reward_weights: list[float] = Field([])
    tasks: dict[str, TaskUsage] = Field({})

    @classmethod
    def of_run(cls, prompts: PromptSettings, evaluation: EvalSettings) -> "Usage":
        """Describe the way in which a run with these settings scores its held-out rows."""
        return cls(
            **{key: getattr(prompts, key) for key in PROMPT_KEYS},
            max_tokens=prompts.max_tokens,
            temperature=evaluation.temperature_in_effect,
            top_p=evaluation.top_p,
            top_k=evaluation.top_k,
        )

    def for_task(self, name: str | None) -> "Usage":
        """Return the usage with the columns and labels of one of a mix's tasks.

        No task need be named if there is only one, or if none has a template.
        """
        if name is None and len(self.tasks) == 1:
            (name,) = self.tasks
        if name is None and not any(task.prompt_template for task in self.tasks.values()):
            return self
        if not self.tasks:
            raise UserError("The model was not trained on a mix of tasks. Remove --task.")
        if name not in self.tasks:
            raise UserError(
                "The model was trained on several tasks, each with its own prompt. "
                f"Pick one with --task: {', '.join(self.tasks)}."
            )
        return self.model_copy(update=dict(self.tasks[name]))

    def table_settings(self, *, with_reward: bool) -> dict[str, Any]:
        """Return the settings with which the model's rows were read, and perhaps scored."""
        keys = set(COLUMN_KEYS)
        if with_reward:
            keys.update(["reward", "reward_weights"])
        return self.model_dump(include=keys)

    @classmethod
    def read(cls, path: Path) -> "Usage":
        """Read a usage file, and say what is wrong with a damaged one."""
        try:
            return cls.model_validate_json(path.read_text("utf-8-sig"))
        except UnicodeError:
            raise UserError(f"{path} is not in UTF-8. Save it as that.") from None
        except ValidationError as error:
            problem = error.errors()[0]
            place = ": ".join(map(str, [path, *problem["loc"][:1]]))
            raise UserError(f"{place}: {problem['msg']}. Mend the file.") from None

    def write(self, folder: Path) -> None:
        """Write the usage file into a model's folder."""
        (folder / USAGE_FILE).write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    def needing(self, dtype: object) -> "Usage":
        """Return this usage for weights that are exact in a torch dtype.

        Weights in float16 need float32, since bfloat16 cannot hold them.
        """
        is_bfloat16 = str(dtype).removeprefix("torch.") == "bfloat16"
        return self.model_copy(update={"dtype": "bfloat16" if is_bfloat16 else "float32"})
