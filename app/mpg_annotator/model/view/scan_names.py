"""Short names for a list of scans, which keep the parts that tell the scans apart."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

MAX_NAME_LENGTH = 24  # characters that fit in the list
_TOKEN_PATTERN = re.compile(r"[^-_. ]*[-_. ]|[^-_. ]+")  # a word with the separator after it


def shorten_scan_names(paths: Collection[Path]) -> dict[Path, str]:
    """Return a name for each of `paths`, in which "…" replaces words that similar names share.

    Files of the same name get their directory's name in front.
    """
    file_name_counts = Counter(path.name for path in paths)
    names = {
        path: path.name if file_name_counts[path.name] == 1 else f"{path.parent.name}/{path.name}"
        for path in paths
    }
    series = defaultdict(list)  # Names with equally many words are compared word by word.
    for name in set(names.values()):
        tokens = _TOKEN_PATTERN.findall(name)
        series[len(tokens)].append(tokens)
    short_names: dict[str, str] = {}
    for token_lists in series.values():
        short_names.update(zip(map("".join, token_lists), _shorten_series(token_lists)))
    counts = Counter(short_names.values())
    return {
        path: short_names[name] if counts[short_names[name]] == 1 else name
        for path, name in names.items()
    }


def _shorten_series(token_lists: list[list[str]]) -> list[str]:
    """Join each list of words, omitting the runs that all lists share until the names fit."""
    is_shared = [len(set(tokens)) == 1 for tokens in zip(*token_lists)]
    run_ends = [index for index, shared in enumerate([*is_shared, False]) if not shared]
    names = list(map("".join, token_lists))
    for run_end in run_ends if len(token_lists) > 1 else ():
        if max(map(len, names)) <= MAX_NAME_LENGTH:
            break
        names = []
        for tokens in token_lists:
            parts = (
                "…" if index < run_end and is_shared[index] else token
                for index, token in enumerate(tokens)
            )
            names.append(re.sub("[-_. ]?…+", "…", "".join(parts)))
    return names
