"""Says why the Hub did not supply a model. transformers gives one error for many causes, and passes over some."""

from collections.abc import Iterator, Sequence

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError, RepositoryNotFoundError

from shardparity.system.errors import UsageError, one_line

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


def require_one_of(model: str, files: Sequence[str], what: str) -> None:
    """In the cache, or on the Hub. Nothing is downloaded."""
    if any(isinstance(try_to_load_from_cache(model, file), str) for file in files):
        return
    for file in files:
        try:
            get_hf_file_metadata(hf_hub_url(model, file))
            return
        except Exception as error:
            if _status_of(error) != 404 or isinstance(error, RepositoryNotFoundError):
                raise UsageError(hub_failure(model, what, error) or _unreachable(model, what, error)) from None
    raise UsageError(f"{model} is on the Hub, but has no {files[0]}; name a model that transformers saved")


def hub_failure(model: str, what: str, error: BaseException) -> str | None:
    """None if the Hub is not the cause."""
    causes = list(_chain(error))
    status = next(filter(None, map(_status_of, causes)), None)
    if any(isinstance(each, GatedRepoError) for each in causes):
        return f"{model} is gated, and you have no access to {what}; accept its terms on the Hub, and {_LOG_IN}"
    if any(isinstance(each, RepositoryNotFoundError) for each in causes):
        return (
            f"unknown model '{model}': it is not a folder, and the Hub shows you no such model; "
            f"check the spelling, or for a private one {_LOG_IN}"
        )
    if status in (401, 403):
        return f"the Hub forbids access to {what} of {model} (HTTP {status}); check your token's rights, and any proxy"
    if status and status != 404:
        return f"the Hub answered HTTP {status} when asked for {what} of {model}; try again later"
    if constants.HF_HUB_OFFLINE and isinstance(error, OSError):
        return (
            f"{model} is not a folder, the cache lacks {what}, and the Hub is switched off; "
            f"unset HF_HUB_OFFLINE, or run `hf download {model}` where there is a network"
        )
    if any(isinstance(each, LocalEntryNotFoundError) for each in causes):
        return _unreachable(model, what, causes[-1])
    return None


def _unreachable(model: str, what: str, error: BaseException) -> str:
    return (
        f"{model} is not a folder, the cache lacks {what}, and the Hub cannot be reached ({one_line(error, 80)}); "
        "check the network"
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _status_of(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
