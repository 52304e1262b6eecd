"""The public function `export`, which asks the fitting domain."""

from pathlib import Path

from treadle.config.files import StrPath
from treadle.domains.domain_type import ExportOptions
from treadle.domains.registry import domain_of_model
from treadle.tasks.settings import Function


def export(
    model: StrPath,
    out: StrPath | None = None,
    *,
    adapter: bool = False,
    dtype: str = "float32",
    score: bool = True,
    encoder: Function | None = None,
) -> Path:
    """Write a control policy as ONNX, or a language model to a new folder.

    A language model is merged, unless `adapter` asks for its adapter alone. If `dtype` rounds a
    run's weights, both models are scored on its held-out rows, unless `score` is false.
    """
    options = ExportOptions(adapter=adapter, dtype=dtype, score=score, encoder=encoder)
    return domain_of_model(model).export(model, out, options)
