"""Matches names as people type them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection

from d3_decide.errors import RequestError

MOST_LISTED = 20
_PLACE = re.compile(r" \(column \d+\)\Z")


def folded(name: str) -> str:
    """The same for names that differ only in case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def distinct(names: list[str]) -> list[str]:
    """A repeated name gets its place added, so that each column can be kept and asked for."""
    while len(counts := Counter(names)) < len(names):
        names = [f"{name} (column {place})" if counts[name] > 1 else name for place, name in enumerate(names, 1)]
    return names


def stem(name: str) -> str:
    """Folded, and without the place that `distinct` adds."""
    return folded(_PLACE.sub("", name))


def alike(name: str, names: Collection[str]) -> list[str]:
    """Those of `names` that may be meant. An exact match wins."""
    return [name] if name in names else [other for other in names if folded(name) in (folded(other), stem(other))]


def find_name(name: str, names: Collection[str], owner: str, noun: str) -> str:
    matches = alike(name, names)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise RequestError(f"{owner} has more than one {noun} like {name!r:.80}: {listed(matches)}; spell one exactly")
    raise RequestError(f"{owner} has no {noun} {name!r:.80}; it has {listed(names) or 'none'}")


def listed(names: Collection[str], show: Callable[[str], str] = "{!r:.60}".format) -> str:
    shown = ", ".join(map(show, list(names)[:MOST_LISTED]))
    return f"{shown} and {len(names) - MOST_LISTED:,} more" if len(names) > MOST_LISTED else shown
