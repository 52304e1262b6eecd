"""A model's prompts as other programs will write them, from its chat template and its usage."""

from typing import Any

from treadle.lm.model.loading import ModelFiles
from treadle.lm.model.usage import Usage
from treadle.lm.model.usage_files import templates_with_usage
from treadle.lm.templates.defaults import AS_PLAIN_TEXT, NO_TEMPLATE
from treadle.lm.templates.template import QUESTION, chat_message
from treadle.tasks.messages import Message

NO_THINKING = "{% set enable_thinking = false %}"


class Prompts:
    """The chat templates of an export, which have the run's settings as their defaults."""

    def __init__(self, files: ModelFiles, usage: Usage) -> None:
        self._tokenizer = files.tokenizer
        self._sources = templates_with_usage(usage, files)

    def write(self, *messages: Message, **variables: Any) -> str:
        """Return the prompt for a conversation, or "" if the template refuses it."""
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                chat_template=self._sources["default"],
                add_generation_prompt=True,
                tokenize=False,
                **variables,
            )
        except Exception:
            # A template is a program, and may fail in any way.
            return ""

    def sample(self, **variables: Any) -> str:
        """Return the prompt for one question."""
        return self.write(chat_message("user", QUESTION), **variables)

    def for_llama_cpp(self) -> list[dict[str, str]]:
        """Return each template with its name."""
        head = ""
        if self.sample(enable_thinking=True) != self.sample():
            # llama-server turns thinking on for each request, so a default would never apply.
            head = NO_THINKING
        templates = []
        for name, source in self._sources.items():
            # It does not start with a template that refuses the conversations which it tries.
            source = source.replace(NO_TEMPLATE, AS_PLAIN_TEXT)
            templates.append({"name": name, "template": head + source})
        return templates
