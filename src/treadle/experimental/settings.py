"""The settings that only experimental methods read.

A recipe has to know all of its fields, so `config/recipe.py` imports this module. It is the only
part of this package that the core imports, and it must stay quick to import.
"""

from typing import Annotated

from pydantic import Field

from treadle.lm.settings import CreditSettings
from treadle.remote.settings import Address
from treadle.runtime.settings import CommaSeparated, Settings


class ExperimentalCreditSettings(CreditSettings):
    """Experimental: credit for turns"""

    duration_cap: float | None = Field(None, ge=1)
    """Weight each turn by how long its action took, over the step's mean, up to this. It favours
    slow actions."""


class ExperimentalLearnerSettings(Settings):
    """Experimental: learning"""

    high_entropy_share: float = Field(1.0, gt=0, le=1)
    """Train only on this share of a group's model calls, those with the highest mean entropy
    (DART)."""
    critic_attention: bool = True
    """Whether the critic's attention layers are trained."""
    # This takes the place of the core's section, so the class comes first among a recipe's bases.
    credit: ExperimentalCreditSettings = Field(default_factory=ExperimentalCreditSettings)


class SwarmSettings(Settings):
    """Experimental: swarms"""

    share_at: Address | None = None
    """HOST:PORT at which other runs of a swarm can fetch this one's replies."""
    peers: Annotated[list[str], CommaSeparated] = []
    """The URLs of other runs, whose replies to the same prompts are scored here and trained on."""
    foreign_share: float = Field(0.5, gt=0, lt=1)
    """The most of a step's rows that come from `peers`."""
