"""The lists of a save that grow with the run, stored as their changes so that saves stay small."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from replay.disk import storage
from replay.disk.storage import Tree
from replay.errors import DamagedFileError, first_that_opens

Lists = dict[str, list[Any]]

_FILE = "journal.{}.jsonl"


class Journal:
    """A file whose lines give, for each list, how many leading items went and which were added.

    Even and odd saves each have a copy, so damage to one leaves the other save whole.
    """

    def __init__(self, folder: Path, text: bytes = b"") -> None:
        self.lists: Lists = {}
        self._folder = folder
        self._text, self._digest = bytearray(text), hashlib.sha256(text)
        self._written: dict[Path, int] = {}  # The bytes that this process has put in each copy.
        for line in text.splitlines():
            for name, (dropped, added) in json.loads(line).items():
                items = self.lists.setdefault(name, [])
                del items[:dropped]
                items += added

    @classmethod
    def read(cls, folder: Path, mark: Tree, *saves: int) -> "Journal":
        """The journal as it was when `write` returned `mark`, from the copy of any of `saves`."""

        def checked(save: int) -> bytes:
            path = folder / _FILE.format(save % 2)
            text = storage.read_bytes(path)[: mark["length"]]
            if hashlib.sha256(text).hexdigest() != mark["checksum"]:
                raise DamagedFileError(f"{path} is damaged: it does not match its checksum.")
            return text

        return cls(folder, first_that_opens(checked, saves))

    def copy_to(self, folder: Path, save: int) -> None:
        with storage.atomic_write(folder / _FILE.format(save % 2)) as file:
            file.write(self._text)

    def write(self, save: int, lists: Lists) -> Tree:
        """Appends the lists' changes to that save's copy. Returns its length and checksum."""
        changes = {
            name: _change(self.lists.get(name, []), items)
            for name, items in lists.items()
            if items != self.lists.get(name)
        }
        if changes:
            line = json.dumps(changes).encode() + b"\n"
            self._text += line
            self._digest.update(line)
            self.lists = {name: list(items) for name, items in lists.items()}

        path = self._folder / _FILE.format(save % 2)
        if path.is_file() and path.stat().st_size == self._written.get(path):
            with storage.appending(path) as file:
                file.write(self._text[self._written[path] :])
                file.flush()
                os.fsync(file.fileno())
        else:
            with storage.atomic_write(path) as file:
                file.write(self._text)
        self._written[path] = len(self._text)
        return {"length": len(self._text), "checksum": self._digest.hexdigest()}


def _change(old: list[Any], new: list[Any]) -> tuple[int, list[Any]]:
    dropped = old.index(new[0]) if new and new[0] in old else len(old)
    if old[dropped:] != new[: len(old) - dropped]:
        dropped = len(old)
    return dropped, new[len(old) - dropped :]
