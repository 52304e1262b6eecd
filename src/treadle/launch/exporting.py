"""The public function `export`, which asks the fitting domain."""

from pathlib import Path

from treadle.config.files import StrPath
from treadle.domains.domain_type import ExportOptions
from treadle.domains.model_card import is_export
from treadle.domains.registry import domain_of_model
from treadle.errors import UserError
from treadle.launch.studies.study import run_to_use
from treadle.runtime.settings import user_path
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.settings import Function


def export(
    model: StrPath,
    out: StrPath | None = None,
    *,
    format: str | None = None,
    adapter: bool = False,
    dtype: str | None = None,
    score: bool = True,
    encoder: Function | None = None,
    push: str | None = None,
    public: bool = False,
) -> Path:
    """Write a control policy as ONNX or C, or a language model to a new folder.

    A control policy's `format` is "onnx" or "c". By default it follows the suffix of `out`.

    A language model is merged, unless `adapter` asks for its adapter alone. Its `format` is
    "transformers" or "gguf". If `dtype` rounds a run's weights, both models are scored on its
    held-out rows, unless `score` is false.

    `push` names a repository on the Hub to upload the folder to, which is private unless `public`.
    Without `out`, it uploads an earlier export.
    """
    model = run_to_use(model)
    options = ExportOptions(
        adapter=adapter,
        dtype=dtype,
        score=score,
        encoder=encoder,
        format=format,
        is_for_hub=push is not None,
    )
    if push is None:
        if public:
            raise UserError("--public applies to an upload. Add --push NAME, or remove it.")
        return domain_of_model(model).export(model, out, options)

    # The Hub's client is slow to import.
    from treadle.launch.hub import HubRepository

    _check_folder_to_upload(model, out, options)
    repository = HubRepository(push, public=public)
    if out is None:
        folder = user_path(model)
    else:
        domain_of_model(model).export(model, out, options)
        folder = user_path(out)
    repository.upload(folder)
    return folder


def _check_folder_to_upload(model: StrPath, out: StrPath | None, options: ExportOptions) -> None:
    """Refuse an upload of anything but an export's own folder, all of which is uploaded."""
    if out is None:
        changes_it = options.format or options.dtype or options.adapter or options.encoder
        if changes_it or not is_export(user_path(model)):
            raise UserError("--push uploads an export's folder. Name a new one with --out DIR.")
        return
    folder = user_path(out)
    if is_export(folder):
        raise UserError(
            f"{out} holds an export already. Choose a new folder, or upload that one: "
            f"treadle export {out} --push NAME"
        )
    if folder.suffix in (".onnx", ".c") or not RunFolder(folder).is_empty():
        raise UserError("--push uploads a whole folder, so --out must be a new or empty one.")
