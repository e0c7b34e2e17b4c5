"""Downloads from Hugging Face hub repositories, specified as NAME or NAME@REVISION."""

from collections.abc import Iterable
from pathlib import Path
from time import sleep
from typing import Any

from megatron_ext.utils.errors import UserError
from megatron_ext.utils.log import get_logger, is_rank_zero

logger = get_logger(__name__)

_RETRY_DELAYS = (1, 2, 4, 8)  # seconds, unless the response has a Retry-After header
_MAX_RETRY_DELAY = 60
_commits: dict[str, str] = {}  # the commit hash that each name has resolved to


def download_snapshot(name: str, patterns: list[str], shows_progress: bool = False) -> Path:
    """Download the matching files of a repository, and return its snapshot directory.

    A process resolves each revision to a commit once, so all files come from the same commit and
    cached files need no further request. HTTP 429 and 5xx responses are retried.

    Args:
        name: A repository, optionally followed by `@` and a branch, tag or commit.
        patterns: Glob patterns of the files. A pattern may match nothing.
        shows_progress: Whether rank zero shows a progress bar.
    """
    from huggingface_hub import is_offline_mode, snapshot_download  # slow to import
    from huggingface_hub.utils import tqdm

    class DisabledProgressBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    repository, separator, revision = name.partition("@")
    if separator and not revision:
        raise UserError(
            f"{name} has an empty revision. Specify a branch, tag or commit after the @."
        )
    delays = iter(_RETRY_DELAYS)
    while True:
        try:
            directory = snapshot_download(
                repository,
                revision=_commits.get(name) or revision or None,
                allow_patterns=patterns,
                local_files_only=is_offline_mode(),  # so that the error names a missing file
                tqdm_class=None if shows_progress and is_rank_zero() else DisabledProgressBar,
            )
        except Exception as error:  # huggingface_hub also propagates its HTTP library's errors.
            response = _find_response(error)
            if not _is_transient(response) or (delay := next(delays, None)) is None:
                raise UserError(_describe_failure(name, error)) from None
            retry_after = response.headers.get("Retry-After", "")
            delay = min(int(retry_after), _MAX_RETRY_DELAY) if retry_after.isdecimal() else delay
            logger.info(
                f"The hub returned HTTP {response.status_code} for {name}; retrying in {delay} s."
            )
            sleep(delay)
        else:
            _commits[name] = Path(directory).name
            return Path(directory)


def find_unverified_files(name: str, directory: Path, file_names: Iterable[str]) -> list[str]:
    """Return the `file_names` that a cached snapshot lacks, but that may exist on the hub.

    `download_snapshot` rejects an incomplete snapshot if the cache has the repository's file
    listing. A cache that was filled file by file has only a `.no_exist` entry per failed request.

    Args:
        name: The hub name or local directory that was opened.
        directory: The result of `download_snapshot` for `name`, or the local directory.
        file_names: Paths relative to `directory`.
    """
    if Path(name).is_dir() or directory.parent.name != "snapshots":
        return []
    repository = directory.parents[1]
    commit = directory.name
    if (repository / "trees" / f"{commit}.json").exists():
        return []
    no_exist_directory = repository / ".no_exist" / commit
    return [
        file_name
        for file_name in file_names
        if not (directory / file_name).exists() and not (no_exist_directory / file_name).exists()
    ]


def describe_download(name: str) -> str:
    """Return the error-message hint for downloading the missing files of `name`."""
    repository, _, revision = name.partition("@")
    command = f"hf download {repository}" + (f" --revision {revision}" if revision else "")
    return f"Run this command once with network access and without HF_HUB_OFFLINE, or `{command}`."


def _find_response(error: BaseException | None) -> Any:
    """Return the HTTP response that caused `error`, or None."""
    while error is not None:
        if (response := getattr(error, "response", None)) is not None:
            return response
        error = error.__cause__
    return None


def _is_transient(response: Any) -> bool:
    return response is not None and (response.status_code == 429 or response.status_code >= 500)


def _describe_failure(name: str, error: Exception) -> str:
    from huggingface_hub import errors, is_offline_mode

    response = _find_response(error)
    status = None if response is None else response.status_code
    repository, _, revision = name.partition("@")
    reason = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
    login_advice = "set HF_TOKEN to an access token, or run `hf auth login`"
    if isinstance(error, errors.HFValidationError):
        return f"{name} is neither a directory nor a valid hub name ({reason}). Check the name."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no revision {revision or 'main'}. Use a branch, tag or commit."
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repository} is gated (HTTP {status}). Request access on its page, then "
            f"{login_advice}."
        )
    if status in (401, 403, 404):
        # The hub returns 401 for a repository that does not exist, unless a token is sent.
        advice = {
            401: f"Check the path or the name; for a private model, {login_advice}.",
            403: "Check that the access token in HF_TOKEN may read this repository.",
            404: "Check the path or the name, and that your account may read the repository.",
        }[status]
        if "/" not in repository:
            advice += " Most hub names include their owner, as in google-bert/bert-base-uncased."
        return f"{name} is not a directory, and the hub returned HTTP {status}. {advice}"
    if status == 429:
        return (
            f"The hub is rate-limiting requests for {name} (HTTP 429). Try again later; for a "
            f"higher limit, {login_advice}. If the files are cached, HF_HUB_OFFLINE=1 avoids all "
            "requests."
        )
    if _is_transient(response):
        return f"The hub is unavailable for {name} (HTTP {status}). Try again later."
    if isinstance(error, errors.LocalEntryNotFoundError) and status is None:
        cause = "HF_HUB_OFFLINE is set" if is_offline_mode() else "the hub is unreachable"
        if isinstance(error, errors.IncompleteSnapshotError):
            return f"{reason}, and {cause}. {describe_download(name)}"
        return (
            f"{name} is not a directory and its files are not in the hub cache, and {cause}. "
            f"Check the path or the name. {describe_download(name)}"
        )
    return f"Cannot download {name} from the hub: {reason}. Check the network and disk space."
