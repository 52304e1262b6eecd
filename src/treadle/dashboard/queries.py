"""What the page may ask for, and plain words for a value that will not do."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

MAX_SEARCH_CHARACTERS = 1000

# A whole number that fits SQLite's integers.
WholeNumber = Annotated[int, Field(ge=0, lt=2**63)]

STEP_RULE = "A step is a whole number, 0 or more."
REWARD_RULE = "A reward is a number, such as 0.5."
RULES = {
    "first": STEP_RULE,
    "last": STEP_RULE,
    "before": STEP_RULE,
    "after": STEP_RULE,
    "least": REWARD_RULE,
    "most": REWARD_RULE,
    "threshold": REWARD_RULE,
    "text": f"A search has at most {MAX_SEARCH_CHARACTERS:,} characters.",
}


class StepRange(BaseModel):
    """The query of a view that can be narrowed to some steps."""

    first: WholeNumber | None = None
    last: WholeNumber | None = None


class GroupQuery(BaseModel):
    """The query for a group, which names any one of its episodes."""

    id: WholeNumber


class Selection(StepRange, allow_inf_nan=False):
    """The filters and the order of a list of episodes, and where its next page begins."""

    # The range of rewards.
    least: float | None = None
    most: float | None = None
    split: str | None = None
    row: WholeNumber | None = None
    end: str | None = None
    task: str | None = None
    role: str | None = None
    text: str = Field("", max_length=MAX_SEARCH_CHARACTERS)
    within: Literal["all", "replies", "prompts"] = "all"
    order: Literal["newest", "oldest", "best", "worst"] = "newest"
    # The step or reward, and the id, at which the page before ended.
    after_key: float | None = None
    after_id: WholeNumber | None = None


class RepliesQuery(BaseModel, allow_inf_nan=False):
    """Which two evaluations of a held-out set to put side by side, and which of their rows."""

    split: str | None = None
    before: WholeNumber | None = None
    after: WholeNumber | None = None
    # The least reward of a right reply.
    threshold: float | None = None
    change: Literal["wrong", "fixed", "broke", "still_wrong", "still_right"] | None = None
    # A label, and what the later reply took it for: another label, or no label at all.
    expected: str | None = None
    predicted: str | None = None
    no_label: bool = False
    shown: WholeNumber = 40


class EvaluationQuery(BaseModel):
    """Which evaluation by `treadle eval` to show, by default the newest, and which of its rows."""

    name: str | None = None
    rows: Literal["wrong", "right", "all"] = "wrong"
    shown: WholeNumber = 40


def explain_refusal(error: ValidationError) -> str:
    """Say what is wrong with the first value of a query that was refused."""
    problem = error.errors()[0]
    name = str(problem["loc"][0])
    if name in RULES:
        return f"{RULES[name]} '{problem['input']!s:.40}' will not do."
    return f"The address has no usable value for '{name}'."
