"""Gives each cause of a refused request its HTTP status and its words."""

from pydantic import ValidationError

from treadle.errors import BadRequest, ContextFull, LimitReached
from treadle.gateway.api import ApiError

# A request that raises one of these is refused. Any other exception is a bug.
REFUSALS = (ApiError, ValidationError, BadRequest, LimitReached)


def as_api_error(error: Exception) -> ApiError:
    """Return the HTTP error for one of `REFUSALS`."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        # A field with two forms gives a problem for each. The deeper one is about the form meant.
        problem = max(error.errors()[:2], key=lambda problem: len(problem["loc"]))
        place = ".".join(map(str, problem["loc"]))
        return ApiError(400, f"{place or 'The request'}: {problem['msg']}")
    if isinstance(error, ContextFull):
        message = f"This model's maximum context length is exceeded: {error}."
        return ApiError(400, message, "context_length_exceeded")
    return ApiError(400, str(error))
