"""Uploads an export to the Hugging Face Hub."""

import shlex
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from treadle.console.terminal import Terminal
from treadle.errors import RunFailed, UserError

# transformers might load these leftovers of an earlier upload in place of the new weights.
OLD_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json", "adapter_*"]


class HubRepository:
    """A place to upload to. Making one checks the name and the login, and changes nothing there."""

    def __init__(self, name: str, *, public: bool) -> None:
        try:
            validate_repo_id(name)
        except HFValidationError as error:
            raise UserError(f"--push takes NAME or OWNER/NAME. {error}") from None
        if not huggingface_hub.get_token():
            raise UserError(
                "--push needs a login to the Hub. Run `hf auth login`, or set HF_TOKEN."
            )
        self._api = huggingface_hub.HfApi()
        self._public = public
        try:
            account = self._api.whoami()
            self.name = name if "/" in name else f"{account['name']}/{name}"
            is_private = self._is_private()
        except Exception as error:
            # The errors of the Hub's client have no common base class.
            raise UserError(
                f"--push cannot use the Hub: {error}\nCheck the network and `hf auth whoami`."
            ) from None

        if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise UserError("--push needs a token that may write. Run `hf auth login` with one.")
        owners = [account["name"], *(group["name"] for group in account.get("orgs", []))]
        owner, _ = self.name.split("/")
        if is_private is None and owner.lower() not in map(str.lower, owners):
            raise UserError(f"--push cannot create {self.name}. Your owners: {', '.join(owners)}.")
        self._refuse_to_publish_unasked(is_private)

    def _is_private(self) -> bool | None:
        """Say whether the repository is private, or return None if there is none yet."""
        try:
            return bool(self._api.model_info(self.name).private)
        except RepositoryNotFoundError:
            return None

    def _refuse_to_publish_unasked(self, is_private: bool | None) -> None:
        if is_private is False and not self._public:
            raise UserError(
                f"{self.name} is public on the Hub, so anyone could read the model and its "
                "prompt. Add --public, or --push another name."
            )

    def upload(self, folder: Path) -> None:
        """Upload an export's folder, which stays as it is."""
        has_weights = any(folder.glob("*.safetensors"))
        try:
            url = self._api.create_repo(self.name, private=not self._public, exist_ok=True)
            # Somebody may have made it, or opened it, while the export was being written.
            is_private = self._is_private()
            self._refuse_to_publish_unasked(is_private)
            self._api.upload_folder(
                repo_id=self.name,
                folder_path=folder,
                commit_message="Upload a model that Treadle has exported",
                ignore_patterns=[".*"],
                delete_patterns=OLD_WEIGHTS if has_weights else None,
            )
        except UserError:
            raise
        except Exception as error:
            again = ["treadle", "export", str(folder), "--push", self.name]
            if self._public:
                again.append("--public")
            raise RunFailed(
                f"The upload to {self.name} failed: {error}\n"
                f"The export is whole. To upload it again: {shlex.join(again)}"
            ) from None

        terminal = Terminal()
        terminal.say(f"Uploaded to {url}, which is {'private' if is_private else 'public'}.")
        if is_private and self._public:
            terminal.warn("It was private already, and stays so. Open it in its settings there.")
