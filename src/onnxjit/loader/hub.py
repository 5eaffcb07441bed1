"""Files on the Hugging Face Hub, named as `hf://owner/repo[@revision]/path`."""

from __future__ import annotations

import posixpath
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from onnxjit.errors import ModelError, OptionError

if TYPE_CHECKING:
    from huggingface_hub import HfUri

_FIX_FORM = "write it as hf://owner/repo/path.onnx, or as hf://owner/repo@revision/path.onnx."


class NotOnHub(ModelError):
    """The Hub has no such repository, revision or file, or none that this user may read."""


def is_on_hub(source: object) -> TypeGuard[str]:
    return isinstance(source, str) and source.startswith("hf://")


@dataclass(frozen=True)
class HubFile:
    """A downloaded file. Its address names the commit, so its neighbours are of the same one."""

    address: HfUri
    path: Path

    def neighbour(self, location: str) -> HubFile:
        """Downloads the file at `location`, a path from this one's folder."""
        name = posixpath.join(posixpath.dirname(self.address.path_in_repo), location)
        return download(replace(self.address, path_in_repo=posixpath.normpath(name)).to_uri())


def download(uri: str) -> HubFile:
    """huggingface_hub keeps the file, and sees to tokens, mirrors and working offline."""
    if find_spec("huggingface_hub") is None:
        raise OptionError(f"{uri!r} needs huggingface_hub.", "pip install 'onnxjit[hub]'")
    from huggingface_hub import errors, hf_hub_download, parse_hf_uri

    try:
        address = parse_hf_uri(uri)
        if address.is_bucket or not address.path_in_repo:
            raise OptionError(f"{uri!r} does not name a file in a repository.", _FIX_FORM)
        name = address.path_in_repo
        path = Path(
            hf_hub_download(address.id, name, repo_type=address.type, revision=address.revision)
        )
    except errors.HfUriError as error:
        raise OptionError(f"{uri!r} is not an address on the Hub: {error.msg}", _FIX_FORM) from None
    except errors.RepositoryNotFoundError as error:
        problem = f"the Hub has no repository {address.id!r}, or it is private or gated."
        raise NotOnHub(problem, "check its name, or get access and run: hf auth login") from error
    except errors.RevisionNotFoundError as error:
        problem = f"{address.id!r} has no revision {address.revision!r}."
        raise NotOnHub(problem, "name one of its branches, tags or commits.") from error
    except errors.RemoteEntryNotFoundError as error:
        files = replace(address, revision=address.revision or "main", path_in_repo="").to_url()
        raise NotOnHub(f"{address.id!r} has no file {name!r}.", f"pick one at {files}") from error
    except OptionError:
        raise
    except Exception as error:  # those of the transport and of the disk have no base in common
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        problem = f"{uri!r} is not in the Hub's local cache, and cannot be downloaded: {reason}"
        fix = "check the address, the connection, HF_HUB_OFFLINE and the free disk space."
        raise ModelError(problem, fix) from error
    commit = path.parents[name.count("/")].name
    return HubFile(replace(address, revision=commit), path)


def download_if_there(uri: str) -> Path | None:
    """None if the repository has no such file. Offline, that is what the Hub said last time."""
    try:
        return download(uri).path
    except ModelError as error:
        from huggingface_hub import errors, parse_hf_uri

        # A mirror gives just the status, and not what it is that is missing.
        status = getattr(getattr(_first_cause(error), "response", None), "status_code", None)
        wider = errors.RepositoryNotFoundError | errors.RevisionNotFoundError
        is_missing = status == 404 and not isinstance(error.__cause__, wider)
        if _is_known_absent(parse_hf_uri(uri)) or is_missing:
            return None
        raise


def _is_known_absent(at: HfUri) -> bool:
    """From an earlier request for the file, or from the list of files that `hf download` keeps."""
    from huggingface_hub import (
        _CACHED_NO_EXIST,
        errors,
        get_cached_repo_tree,
        try_to_load_from_cache,
    )

    with suppress(errors.CachedRepoTreeNotFoundError):
        files = get_cached_repo_tree(at.id, repo_type=at.type, revision=at.revision)
        return all(file.path != at.path_in_repo for file in files)
    known = try_to_load_from_cache(at.id, at.path_in_repo, None, at.revision, at.type)
    return known is _CACHED_NO_EXIST


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error
