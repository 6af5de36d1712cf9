"""The order of commits, as git knows it."""

import re
from collections.abc import Iterable
from pathlib import Path

from heedful._tools.results.programs import output_of

# A commit's time, then its place in the history, since a rebase makes many in one second.
Rank = tuple[int, int]


def rank_of_head() -> Rank | None:
    return max(_ancestry("HEAD", Path()).values(), default=None)


def ranks(commits: Iterable[str], repository: Path) -> dict[str, Rank]:
    """Of those that the repository has, and of their ancestors."""
    hashes = "\n".join(x for x in commits if re.fullmatch("[0-9a-f]{40,64}", x))
    return _ancestry(hashes, repository) if hashes else {}


def _ancestry(revisions: str, repository: Path) -> dict[str, Rank]:
    flags = "--date-order", "--reverse", "--timestamp", "--ignore-missing", "--stdin"
    listed = output_of("git", "-C", str(repository), "rev-list", *flags, given=f"{revisions}\n")
    found, latest = {}, 0
    for place, (time, commit) in enumerate(map(str.split, listed.splitlines()), 1):
        latest = max(latest, int(time))  # a wrong clock must not put a child before its parent
        found[commit] = latest, place
    return found
