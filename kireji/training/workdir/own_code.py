"""Runs a user's experiment file with the local files that it imports, and keeps all of them with the run."""

import ast
import builtins
import contextlib
import importlib.util
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from kireji.common.config import Part, from_dict
from kireji.common.console import log
from kireji.common.errors import UserError
from kireji.common.files import write_atomically
from kireji.training.workdir.layout import Workdir
from kireji.training.workdir.migrate import OLD_PACKAGES, OldModule

_SWITCH = "KIREJI_RUN_CODE"
_numbers = itertools.count()


class _Code:
    """An experiment file and the files in `folder` that it imports, as they were when it was read.

    They run as the modules of a private package. So a user's `models` meets neither ours nor that of another run.
    """

    def __init__(self, path: Path, folder: Path, old_imports: bool = False) -> None:
        self.path, self.folder, self.old_imports = path, folder, old_imports
        self.text = path.read_bytes()
        self.files: dict[str, bytes] = {}
        """By their path in `folder`."""
        self._package = f"kireji_experiment_{next(_numbers)}"
        self._collect(self.text, path, "")

    def _collect(self, text: bytes, path: Path, package: str) -> None:
        """Follows every import statement, those inside functions included."""
        for node in ast.walk(ast.parse(text, str(path))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
            if isinstance(node, ast.ImportFrom):
                base = _absolute(node.module or "", package, node.level)
                names = [f"{base}.{name}".strip(".") for name in names]
            for parts in (name.split(".") for name in names):
                if parts[0] == "kireji" or parts[0] in sys.stdlib_module_names:
                    continue
                for stem in itertools.accumulate(parts, "{}/{}".format):
                    for file in (f"{stem}.py", f"{stem}/__init__.py"):
                        if file not in self.files and (found := self.folder / file).is_file() and found != self.path:
                            self.files[file] = found.read_bytes()
                            self._collect(self.files[file], found, ".".join(file.split("/")[:-1]))

    def run(self) -> ModuleType:
        import cloudpickle

        module = self._execute("", self.text, self.path, "")
        cloudpickle.register_pickle_by_value(module)  # Grain's workers cannot import the private package.
        return module

    def _execute(self, name: str, text: bytes, path: Path, package: str) -> ModuleType:
        module = ModuleType(f"{self._package}.{name}".strip("."))
        vars(module).update(__file__=str(path), __package__=f"{self._package}.{package}".strip("."))
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        sys.modules[module.__name__] = module
        exec(compile(text, str(path), "exec"), vars(module))  # Unlike an import, it leaves no __pycache__.
        return module

    def _has(self, name: str) -> bool:
        stem = name.replace(".", "/")
        return any(file == f"{stem}.py" or file.startswith(f"{stem}/") for file in self.files)

    def _module(self, name: str) -> ModuleType:
        if module := sys.modules.get(f"{self._package}.{name}".strip(".")):
            return module
        above, _, last = name.rpartition(".")
        parent, stem = self._module(above), name.replace(".", "/")
        if module := sys.modules.get(f"{self._package}.{name}"):  # Its package has just imported it.
            return module
        if self.old_imports and name.partition(".")[0] in OLD_PACKAGES:
            module = sys.modules[f"{self._package}.{name}"] = OldModule(name)
        elif self._has(name):
            is_package = f"{stem}/__init__.py" in self.files or f"{stem}.py" not in self.files
            file = f"{stem}/__init__.py" if is_package else f"{stem}.py"
            module = self._execute(name, self.files.get(file, b""), self.folder / file, name if is_package else above)
        else:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if above:
            setattr(parent, last, module)
        return module

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> ModuleType:
        """Replaces `__import__` in these modules only."""
        top = name.partition(".")[0]
        if level:
            name = _absolute(name, globals["__package__"].partition(".")[2], level)
        elif not (self._has(top) or (self.old_imports and top in OLD_PACKAGES)):
            return builtins.__import__(name, globals, locals, fromlist, level)
        module = self._module(name)
        for item in fromlist or ():
            if self._has(inner := f"{name}.{item}".strip(".")) and not hasattr(module, item):
                setattr(module, item, self._module(inner))
        return module if fromlist else self._module(top)


def _absolute(name: str, package: str, level: int) -> str:
    """Resolves a relative import, for which the experiment file's folder is the top package."""
    return importlib.util.resolve_name("." * level + name, f"_.{package}".strip("."))[2:] if level else name


_loaded: dict[Path, _Code] = {}


def run_file(path: Path) -> ModuleType:
    """Runs an experiment file, which registers the parts that it defines."""
    return _run(path, path.parent, path.parent)


def run_stored(workdir: Workdir, beside: Path, old_imports: bool) -> None:
    """Runs the code of a workdir or an export. `beside` is the original's folder, for imports that were not kept."""
    if not from_dict(bool, os.environ.get(_SWITCH) or True, "run_code"):
        raise UserError(
            f"{workdir} holds code, {workdir.code.name}, and --run_code is false. Read it before you allow it."
        )
    log.info("Running %s, the code that came with it. --run_code=false refuses that.", workdir.code)
    _run(workdir.code, workdir.imported, beside, old_imports)


def _run(path: Path, folder: Path, beside: Path, old_imports: bool = False) -> ModuleType:
    if not path.is_file():
        raise UserError(f"There is no experiment file {path}.")
    # Last on the path, for `importlib.import_module` and for imports inside a function that a worker runs.
    sys.path += [place for place in {str(folder.absolute()), str(beside.absolute())} if place not in sys.path]
    code = _loaded[path.absolute()] = _Code(path.absolute(), folder.absolute(), old_imports)
    try:
        return code.run()
    except ModuleNotFoundError as error:
        remedy = f"Install that, or put it in {beside}."
        if (error.name or "").partition(".")[0] in OLD_PACKAGES:
            remedy += " Kireji's own modules begin with `kireji.`, as in `kireji.models.layers.norms`."
        raise UserError(f"{path} imports {error.name}. {remedy}") from error
    except ImportError as error:
        if not old_imports:
            raise
        raise UserError(f"{path} cannot run: {error}. Edit that import.") from error


def _code_of(path: str) -> _Code:
    file = Path(path).absolute()
    return _loaded.get(file) or _Code(file, file.parent)


def text_of(path: str) -> bytes:
    """The text of an experiment file and of the local files that it imports, as it was when they ran."""
    code = _code_of(path)
    return b"\0".join([code.text, *(name.encode() + b"\0" + code.files[name] for name in sorted(code.files))])


def keep(path: str, workdir: Workdir) -> None:
    """Writes an experiment file and the local files that it imports, as they ran, into a workdir or an export."""
    code = _code_of(path)
    for name, text in code.files.items():
        write_atomically(workdir.imported / name, text)
    write_atomically(workdir.code, code.text)


@contextlib.contextmanager
def allowed(run_code: bool) -> Iterator[None]:
    """Allows or refuses stored code. It sets a variable, so it holds for teachers and a sweep's trials too."""
    before = os.environ.get(_SWITCH, "")
    if not run_code:
        os.environ[_SWITCH] = "false"
    try:
        yield
    finally:
        if not run_code:
            os.environ[_SWITCH] = before


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Lets another run's code run, without its parts replacing the present ones of the same kind."""
    families = [(base.family, dict(base.family)) for base in Part.__subclasses__()]
    try:
        yield
    finally:
        for family, members in families:
            family.update(members)
