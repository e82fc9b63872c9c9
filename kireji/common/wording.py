"""Messages are written with flags. Outside the command line, each flag is shown as the argument that it is there."""

import contextlib
import re
from collections.abc import Iterator

_ARGUMENTS = {"accept_changes": "accept_changes=True"}
# A whole command is meant for a shell, so it keeps its flags.
_COMMAND_OR_FLAG = re.compile(r"(?:\bkireji|run\.py) [^`\n]*|(?<![^\s(`'])--([a-z][\w.]*\w)")
_commands_running = 0


@contextlib.contextmanager
def command_line() -> Iterator[None]:
    global _commands_running
    _commands_running += 1
    try:
        yield
    finally:
        _commands_running -= 1


def worded(message: str) -> str:
    if _commands_running:
        return message
    return _COMMAND_OR_FLAG.sub(lambda found: _ARGUMENTS.get(found[1], found[1]) if found[1] else found[0], message)
