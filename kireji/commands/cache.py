"""Lists the cache, or verifies or clears it. Words such as `xla` or `folders/3fa4` choose entries by their start."""

import time
from dataclasses import dataclass

from humanize import naturalsize
from tabulate import tabulate

from kireji.common.cache import DOWNLOADS, Entry, cache_root, entries
from kireji.common.config import Amount
from kireji.common.console import command, log
from kireji.common.errors import UserError, suggest
from kireji.common.files import Busy


@dataclass(frozen=True)
class Options:
    clear: bool = False
    """Delete the entries, except those that a live run uses. Downloads go only if `tfds` is named."""
    verify: bool = False
    """Read every byte of the entries, and delete those that are damaged."""
    unused_days: Amount = 0
    """Choose only the entries that no run has opened for this many days."""


OPTIONS, TAKES = (Options,), "words"


def main(options: Options, words: list[str]) -> None:
    chosen = _choose(words, options.unused_days)
    if options.clear:
        if DOWNLOADS in chosen and DOWNLOADS not in words:
            del chosen[DOWNLOADS]
            log.info("Downloads are kept. `%s` deletes them.", command("cache", "--clear", DOWNLOADS))
        _clear(chosen)
    elif options.verify:
        _verify(chosen)
    else:
        _list(chosen)


def _choose(words: list[str], unused_days: float) -> dict[str, Entry]:
    found = entries()
    for word in words:
        if not (word and any(name.startswith(word) for name in found)):
            hint = suggest(word, {name.partition("/")[0] for name in found}) if found else "It is empty."
            raise UserError(f"The cache in {cache_root()} has no entry {word!r}. {hint}")
    if words:
        found = {name: entry for name, entry in found.items() if name.startswith(tuple(words))}
    if unused_days:
        since = time.time() - unused_days * 24 * 3600
        found = {name: entry for name, entry in found.items() if entry.last_used() < since}
    return found


def _list(chosen: dict[str, Entry]) -> None:
    sizes = {name: entry.size() for name, entry in chosen.items()}
    rows = []
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        entry, seal = chosen[name], chosen[name].seal()
        used = "in use" if entry.in_use() else time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used()))
        if sizes[name]:  # A build that failed leaves only its lock.
            rows.append([name, naturalsize(sizes[name]), used, seal.origin if seal else ""])
    if rows:
        headers = ["entry", "size", "last used", "made from"]
        print(tabulate(rows, headers, disable_numparse=True, colalign=["left", "right", "left", "left"]))
    print(f"{naturalsize(sum(sizes.values()))} in {cache_root()}")


def _verify(chosen: dict[str, Entry]) -> None:
    sealed = {name: entry for name, entry in chosen.items() if entry.seal()}
    damaged = {}
    for name, entry in sealed.items():
        if damage := entry.damage(thorough=True):
            print(f"{name} is damaged: {damage}.")
            damaged[name] = entry
    print(f"Entries verified: {len(sealed)}. Damaged: {len(damaged)}.")
    if damaged:
        _clear(damaged)


def _clear(chosen: dict[str, Entry]) -> None:
    freed = 0
    for name, entry in chosen.items():
        size = entry.size()
        try:
            entry.remove()
            freed += size
        except Busy:
            log.warning("%s is kept, since a live run uses it.", name)
        except OSError as error:
            raise UserError(f"{entry.folder} cannot be deleted: {error}. Is KIREJI_CACHE someone else's?") from error
    print(f"Freed {naturalsize(freed)} in {cache_root()}")
