"""Column names as people type them: case and spacing do not matter where nothing else differs."""

import re
from collections.abc import Iterable, Sequence
from unicodedata import normalize


def loose(name: str) -> str:
    return re.sub(r"[\s_-]+", "", normalize("NFC", name)).casefold()


def respell(header: Sequence[str], known: Iterable[str]) -> tuple[str, ...]:
    """A file's column names, spelled as the known ones that they stand for."""
    exact, present = set(known), set(header)
    if present <= exact:
        return tuple(header)
    spelling = {loose(name): name for name in sorted(exact - present)}
    return tuple(name if name in exact else spelling.get(loose(name), name) for name in header)
