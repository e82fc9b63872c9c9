"""Remembers, by hash, what Kireji has written for this user.

Receipts lie in the user's state folder. So they survive moving a file and clearing the cache, and no download can
bring its own. A lost receipt costs only a refusal.
"""

import hashlib
import os
from pathlib import Path

from kireji.common.console import log


def state_root() -> Path:
    """Returns `kireji` in `$XDG_STATE_HOME`, which is `~/.local/state` by default."""
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state").expanduser().absolute() / "kireji"


class Receipts:
    """A set of byte strings that outlives the process: their hashes, appended to 256 files that are each read once."""

    def __init__(self, name: str) -> None:
        self._folder = state_root() / name
        self._read: dict[str, set[str]] = {}
        self._has_warned = False

    def __contains__(self, item: bytes) -> bool:
        key = hashlib.sha256(item).hexdigest()[:32]
        if key[:2] not in self._read:
            try:
                self._read[key[:2]] = set((self._folder / key[:2]).read_text(errors="replace").split())
            except OSError:
                self._read[key[:2]] = set()
        return key in self._read[key[:2]]

    def add(self, item: bytes) -> None:
        if item in self:
            return
        key = hashlib.sha256(item).hexdigest()[:32]
        self._read[key[:2]].add(key)
        try:
            self._folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._folder.mkdir(exist_ok=True)
            with (self._folder / key[:2]).open("a") as file:
                file.write(f"\n{key}")  # A line that a kill cut short then spoils no other.
        except OSError as error:
            if not self._has_warned:
                log.warning("Kireji will not know these files as its own: %s. Set XDG_STATE_HOME to a folder.", error)
            self._has_warned = True
