"""The public functions `predict` and `chat`."""

from typing import Any

from treadle.config.files import StrPath
from treadle.domains.language.prediction.conversation import converse
from treadle.domains.language.prediction.files import predict_file
from treadle.launch.studies.study import run_to_use
from treadle.runtime.security.redaction import redacting_errors


@redacting_errors()
def predict(model: StrPath, **settings: Any) -> dict[str, Any]:
    """Answer each row of the file `data`, and write the rows with their answers to the file `out`.

    After a stop or a kill, the same call goes on where that was. The result has the `path`, the
    number of `rows`, and how many of them have `problems`.
    """
    return predict_file(run_to_use(model), settings)


@redacting_errors()
def chat(model: StrPath, **settings: Any) -> None:
    """Talk with a language model on standard input and output, until the input ends."""
    converse(run_to_use(model), settings)
