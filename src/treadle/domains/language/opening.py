"""Opens a language run: its inputs are checked before the slow imports that training needs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from treadle.config.recipe import LanguageRecipe
from treadle.domains.language.inputs import checked_inputs
from treadle.domains.language.policies import local_models
from treadle.domains.language.shared_prompting import with_shared_prompting
from treadle.domains.language.usage import for_training
from treadle.lm.model.pins import pinning_models
from treadle.runtime.folder import RunFolder

if TYPE_CHECKING:
    from treadle.domains.base import Domain


@contextmanager
def open_language(
    recipe: LanguageRecipe,
    folder: RunFolder,
    warn: Callable[[str], None],
    later_stages: Sequence[LanguageRecipe],
) -> Iterator["Domain"]:
    """Read the rows, start the user's code, and yield the run's domain."""
    with ExitStack() as stack:
        stack.enter_context(pinning_models(folder.model_revisions()))
        recipe = for_training(recipe, folder, warn)
        examples, code = stack.enter_context(checked_inputs(recipe, later_stages=later_stages))
        for notice in examples.notices:
            warn(notice)
        local_models(recipe)
        recipe = with_shared_prompting(recipe, examples, folder)

        from treadle.domains.language.domain import LanguageDomain

        domain = LanguageDomain(recipe, examples, code)
        from treadle.domains.language.methods import open_added_strategies

        for strategy in open_added_strategies(recipe, warn, stack):
            domain.add_strategy(strategy)
        yield domain
