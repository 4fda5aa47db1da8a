"""Shortens absolute paths, so that a shared report does not show its author's folders."""

import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

_ELLIPSIS = "\N{HORIZONTAL ELLIPSIS}"
_AT_WORD_START = r"""(?<![^\s'"`=:,;(\[{])"""
# In quotes a path may have spaces. "//" follows the scheme of a URL, which is no path.
_ABSOLUTE = re.compile(
    r"""(?<=')/[^'\n]+(?=')|(?<=")/[^"\n]+(?=")|"""
    rf"""{_AT_WORD_START}(?:/[^\s/'"`,;)\]]+){{2,}}"""
)
_IN_A_SETTING = re.compile(rf"\A/.+|{_ABSOLUTE.pattern}")  # Its whole value may be a bare path.


def distinct_endings(paths: Iterable[Path]) -> dict[Path, Path]:
    """Maps each absolute path to its shortest ending that none of the others has."""
    endings: dict[Path, Path] = {}
    paths = set(paths)
    for count in range(1, 1 + max((len(path.parts) for path in paths), default=0)):
        sharing: dict[tuple[str, ...], list[Path]] = {}
        for path in paths:
            sharing.setdefault(path.parts[-count:], []).append(path)
        for ending, (path, *others) in sharing.items():
            if not others:
                endings.setdefault(path, Path(*(part for part in ending if part != path.anchor)))
    return endings


def distinct_shortener(values: Iterable[str]) -> Callable[[str], str]:
    """Returns a function that shortens the paths in these settings, and keeps them distinct."""
    endings = distinct_endings(Path(p) for text in values for p in _IN_A_SETTING.findall(text))
    return functools.cache(
        lambda text: _IN_A_SETTING.sub(lambda path: f"{_ELLIPSIS}/{endings[Path(path[0])]}", text)
    )


def shortener(roots: Iterable[Path]) -> Callable[[str], str]:
    """Returns a function that takes the absolute paths out of any text.

    A path in the working directory becomes relative. One under another of the `roots`, which the
    user gave, begins with that root's name. Any other path keeps only its last part.
    """
    here = Path.cwd()
    given = {Path(os.path.abspath(root)): root for root in roots}  # noqa: PTH100, as it keeps links.
    outside = distinct_endings(path for path in given if not path.is_relative_to(here))
    names = {f"{Path.home()}/": f"{_ELLIPSIS}/", f"{here}/": "", str(here): "."}
    for path, ending in outside.items():
        names |= {str(each): str(ending) for each in (path, path.resolve())}
    known = "|".join(
        re.escape(name) + ("" if name.endswith("/") else r"(?![\w-]|\.\w)")
        for name in sorted(names, key=len, reverse=True)
        if name.strip("/")
    )

    @functools.cache
    def shorten(text: str) -> str:
        text = re.sub(f"{_AT_WORD_START}(?:{known or '(?!)'})", lambda path: names[path[0]], text)
        return _ABSOLUTE.sub(lambda path: f"{_ELLIPSIS}/{Path(path[0]).name}", text)

    return shorten
