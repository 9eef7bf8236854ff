"""Repositories on the Hub as sources of results."""

import contextlib
from pathlib import Path

PREFIX = "hf://"


def source_of(file: str) -> str | None:
    """`hf://models/owner/name`, if the file is in the Hub's cache."""
    from huggingface_hub import constants

    inside = file.removeprefix(f"{constants.HF_HUB_CACHE}/")
    folder = inside.partition("/")[0]
    return PREFIX + folder.replace("--", "/") if inside != file and "--" in folder else None


def commits_of(source: str, ask: bool = False) -> dict[str, str]:
    """Of each branch or tag in the cache. With `ask`, as the Hub has it now, if it answers."""
    from huggingface_hub import HfApi, constants

    path = source.removeprefix(PREFIX)
    kind, _, repository = path.partition("/")
    refs = Path(constants.HF_HUB_CACHE, path.replace("/", "--"), "refs")
    commits = {str(ref.relative_to(refs)): ref.read_text() for ref in sorted(refs.rglob("*")) if ref.is_file()}
    for name in commits if ask else ():
        # Where the Hub does not answer, a load takes what is cached too.
        with contextlib.suppress(Exception):
            found = HfApi().repo_info(repository, revision=name, repo_type=kind.removesuffix("s"), timeout=10)
            commits[name] = found.sha or commits[name]
    return commits
