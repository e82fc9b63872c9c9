"""Errors for the user, and helpers that word messages."""

import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator, Sequence


class Explained(Exception):
    """An error whose message is meant for the user."""

    def __str__(self) -> str:
        return worded(super().__str__())


class UserError(Explained):
    """Raised for wrong input. The message names cause and remedy; the command line exits with 2.

    Example:
        >>> try:
        ...     kireji.get("no_such_recipe")
        ... except kireji.UserError as error:
        ...     print(error)
    """


class Fault(Explained):
    """Raised when a run cannot go on for a known reason, such as a full disk. The message says what to do."""

    status = 1


def suggest(word: str, options: Iterable[str]) -> str:
    """A sentence that points from a mistyped `word` to the nearest of `options`."""
    options = sorted(options)
    same_ending = [o for o in options if o.endswith("." + word.rpartition(".")[2])]
    if close := same_ending[:3] or difflib.get_close_matches(word, options, n=1):
        return f"Did you mean {' or '.join(close)}?"
    if len(options) <= 24:
        return f"Choose from: {', '.join(options)}."
    return ""


def bullets(lines: Sequence[str], most: int = 20) -> str:
    """An indented list to end a message with."""
    rest = [f"... and {len(lines) - most:,} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in [*lines[:most], *rest])


def brief(error: BaseException) -> str:
    """The first line of a library's error, to quote as a cause."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


_ARGUMENTS = {"accept_changes": "accept_changes=True"}
# A whole command is meant for a shell, so it keeps its flags.
_COMMAND_OR_FLAG = re.compile(r"(?:\bkireji|run\.py) [^`\n]*|(?<![^\s(`'])--([a-z][\w.]*\w)")
_commands_running = 0


@contextlib.contextmanager
def command_line() -> Iterator[None]:
    """Marks a command as running, so that messages keep their flags."""
    global _commands_running
    _commands_running += 1
    try:
        yield
    finally:
        _commands_running -= 1


def worded(message: str) -> str:
    """Rewrites `--flag` as the Python argument, unless a command is running."""
    if _commands_running:
        return message
    message = re.sub(r"--run_code=(true|false)", lambda found: f"run_code={found[1].title()}", message)
    return _COMMAND_OR_FLAG.sub(lambda found: _ARGUMENTS.get(found[1], found[1]) if found[1] else found[0], message)
