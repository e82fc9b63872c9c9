"""Runs a user's experiment file, and remembers the text that ran."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from kireji.common.config import Part, from_dict
from kireji.common.console import log
from kireji.common.errors import UserError

_MODULE = "kireji_experiment"
_SWITCH = "KIREJI_RUN_CODE"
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


def run_stored(path: Path, beside: Path) -> None:
    """Runs the code that came with a workdir or an export, which the user may not have written."""
    if not from_dict(bool, os.environ.get(_SWITCH) or True, "run_code"):
        raise UserError(f"{path.parent} holds code, {path.name}, and --run_code is false. Read it before you allow it.")
    log.info("Running %s, the code that came with it. --run_code=false refuses that.", path)
    try:
        run_file(path, beside)
    except ModuleNotFoundError as error:
        raise UserError(f"{path} imports {error.name}. Install that, or put it in {beside}.") from error


@contextlib.contextmanager
def allowed(run_code: bool) -> Iterator[None]:
    """A refusal goes by the environment, so it also holds for pretrained weights, teachers and a sweep's trials."""
    before = os.environ.get(_SWITCH, "")
    if not run_code:
        os.environ[_SWITCH] = "false"
    try:
        yield
    finally:
        if not run_code:
            os.environ[_SWITCH] = before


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
