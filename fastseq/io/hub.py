"""Finds the files of a pretrained model, in a folder or on the Hugging Face hub."""

import re
from pathlib import Path
from typing import Any

from fastseq.extras import require
from fastseq.files import StrPath
from fastseq.io import layout
from fastseq.io.parsing import Json, read_json

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


class ModelFiles:
    """A local folder takes precedence over a hub model of the same name. All hub files come from one commit."""

    def __init__(self, name_or_folder: StrPath, revision: str | None = None) -> None:
        if not isinstance(revision, str | None):
            raise TypeError(f"revision must be a branch, a tag or a commit, not {type(revision).__name__}")
        self.name = name_or_folder
        self.revision = revision
        self._folder = Path(name_or_folder)
        self.is_local = self._folder.is_dir()
        self.path = self._folder.resolve()
        self._is_pinned = False
        self.unreachable = ""  # why the hub could not be reached, or "" if it could
        if self.is_local and revision is not None:
            raise ValueError(f"{self.name} is a folder, so it has no revision {revision!r}")
        is_hub_name = isinstance(self.name, str) and HUB_NAME.fullmatch(self.name) and not self._folder.exists()
        if not (self.is_local or is_hub_name):
            raise FileNotFoundError(f"{self.name} is not a model folder")

    def find(self, file_name: str) -> Path | None:
        """Returns the file's path, or None if the model lacks it. Offline, a cached model has only its cached files."""
        if self.is_local:
            path = (self._folder if self._folder.resolve() == self.path else self.path) / file_name  # after a chdir
            return path if path.is_file() else None
        if self._is_pinned and (cached := self._cached(file_name)) is not None:  # a commit never changes
            return Path(cached) if isinstance(cached, str) else None
        downloaded = self._download(file_name)
        if downloaded is not None and not self._is_pinned and "/" not in file_name:
            self.revision = downloaded.parent.name  # the cache has a folder for each commit
            self._is_pinned = True
        return downloaded

    def _cached(self, file_name: str) -> Any:
        """Returns the cached path, a sentinel if the hub is known to lack the file, or None if nothing is cached."""
        return require("huggingface_hub").try_to_load_from_cache(self.name, file_name, revision=self.revision)

    def _download(self, file_name: str) -> Path | None:
        hub = require("huggingface_hub")
        errors = require("huggingface_hub.errors")
        try:
            return Path(hub.hf_hub_download(self.name, file_name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError as error:
            raise PermissionError(
                f"{self.name} is gated: accept its terms at https://huggingface.co/{self.name}, "
                "and then run `hf auth login` or set HF_TOKEN"
            ) from error
        except errors.RevisionNotFoundError as error:
            raise FileNotFoundError(f"{self.name} has no revision {self.revision!r}") from error
        except errors.RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name} is not a folder, and Hugging Face shows no such model; "
                "if it is private, run `hf auth login` or set HF_TOKEN"
            ) from error
        except Exception as error:  # the hub's HTTP client has its own exception classes
            self.unreachable = str(error).strip().partition("\n")[0]
            is_known = self._is_pinned or self._cached(layout.CONFIG) or self._cached(layout.TOKENIZER)
            if isinstance(error, errors.LocalEntryNotFoundError) and is_known:
                return None
            response = getattr(error.__cause__ or error, "response", getattr(error, "response", None))
            if (status := getattr(response, "status_code", None)) in (401, 403):
                raise PermissionError(
                    f"{self.name} is not a folder, and Hugging Face refused access to it (HTTP {status}); "
                    "check the name, your token's permissions, and any proxy's rules"
                ) from error
            raise self.lacks(file_name) from error

    def lacks(self, what: str, advice: str = "") -> OSError:
        if self.unreachable:
            return OSError(
                f"{self.name} is not a folder, and its {what} cannot be fetched from Hugging Face: {self.unreachable}"
            )
        return FileNotFoundError(f"{self.name} has no {what}{advice}")

    def get(self, file_name: str) -> Path:
        if (path := self.find(file_name)) is None:
            raise self.lacks(file_name)
        return path

    def json(self, file_name: str) -> Json:
        """Reads a JSON file, or returns an empty dict if the model has no such file."""
        path = self.find(file_name)
        return {} if path is None else read_json(path)
