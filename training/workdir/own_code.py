"""Runs a user's experiment file, and remembers the text that ran."""

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from common.config import Part
from common.errors import UserError

COPY = "experiment.py"
"""Its name in a workdir or an export."""
_MODULE = "kireji_experiment"
_texts: dict[Path, bytes] = {}


def run_file(path: Path, beside: Path | None = None) -> ModuleType:
    """Running the file registers the parts that it defines. It can import the modules `beside` it."""
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    if not (path.is_file() and spec):
        raise UserError(f"There is no experiment file {path}.")
    if (neighbours := str((beside or path.parent).absolute())) not in sys.path:
        sys.path.append(neighbours)  # Last, so that the user's `models.py` cannot hide ours.
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    text = _texts[path.absolute()] = path.read_bytes()
    exec(compile(text, str(path), "exec"), vars(module))  # Unlike an import, it leaves no __pycache__.
    return module


def text_of(path: str) -> bytes:
    """The file as it was when it ran. It may have been edited since."""
    return _texts.get(Path(path).absolute()) or Path(path).read_bytes()


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Lets another run's code run, without its parts replacing the present ones of the same kind."""
    families = [(base.family, dict(base.family)) for base in Part.__subclasses__()]
    module = sys.modules.get(_MODULE)
    try:
        yield
    finally:
        for family, members in families:
            family.update(members)
        if module:
            sys.modules[_MODULE] = module
