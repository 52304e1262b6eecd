"""Asks a model's tokenizer and chat template what a run must know before the weights are read."""

from typing import TYPE_CHECKING

from treadle.config.recipe import EvalRecipe, LanguageRecipe
from treadle.domains.language.model_names import model_files, model_name
from treadle.errors import BadRequest
from treadle.lm.settings import PromptSettings
from treadle.tasks.chat import ChatRequest

# It imports torch, which is slow.
if TYPE_CHECKING:
    from treadle.lm.chat.rendering import Renderer


def renderer_for(recipe: LanguageRecipe | EvalRecipe) -> "Renderer | None":
    """Return the renderer of the recipe's model, if it has a single one that runs here."""
    if not recipe.model or recipe.policies or getattr(recipe, "base_url", None):
        return None
    from treadle.lm.chat.rendering import Renderer

    files = model_files(model_name(recipe.model), processor_kwargs=recipe.processor_kwargs)
    return Renderer(files, recipe.part(PromptSettings))


def token_count(renderer: "Renderer", text: str) -> int:
    """Return the number of the model's tokens in a text."""
    return len(renderer.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def thinks_first(renderer: "Renderer", variables: dict[str, object]) -> bool:
    """Return whether the model has a way to write thoughts, and its prompt leaves that open."""
    writer = renderer.writer
    thoughts = writer.thoughts
    has_tags = thoughts.is_named or thoughts.closing in writer.template.marker_ids
    if not (has_tags or thoughts.field):
        return False
    try:
        prompt = writer.prompt(ChatRequest("Hello", template_kwargs=variables))
    except BadRequest:
        return True
    return thoughts.closing not in thoughts.preamble(prompt)
