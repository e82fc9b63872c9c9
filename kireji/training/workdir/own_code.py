"""Runs a user's experiment file with the local files that it imports, and keeps all of them with the run."""

import ast
import builtins
import contextlib
import hashlib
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
from kireji.common.errors import UserError, bullets
from kireji.common.files import write_atomically
from kireji.common.receipts import Receipts, state_root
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
        self.beside: Path | None = None
        """The folder of the original file, if this one has run with it on `sys.path`."""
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

    @property
    def whole_text(self) -> bytes:
        return b"\0".join([self.text, *(name.encode() + b"\0" + self.files[name] for name in sorted(self.files))])

    def receipt(self, beside: Path | None = None) -> bytes:
        """Identifies this text, and with `beside`, that it may import from there."""
        return hashlib.sha256(self.whole_text).digest() + os.fsencode(beside or "")

    def write_files(self, folder: Path) -> None:
        for name, text in self.files.items():
            write_atomically(folder / name, text)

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
_named: set[bytes] = set()
"""The receipts of the files that the user has named in this process."""


def run_file(path: Path) -> ModuleType:
    """Runs an experiment file, which registers the parts that it defines."""
    code = _read(path, path.parent)
    code.beside = code.folder
    module = _run(code, [code.folder], path.parent)
    _named.update([code.receipt(), code.receipt(code.folder)])
    return module


def run_stored(workdir: Workdir, beside: Path, old_imports: bool) -> None:
    """Runs the code of a workdir or an export, if it is the user's own or `--run_code` is true.

    `beside` is the original's folder, for imports that were not kept.
    """
    if (allowed := _choice()) is False:
        raise UserError(
            f"{workdir} holds code, {workdir.code.name}, and --run_code is false. Read it before you allow it."
        )
    try:
        code = _read(workdir.code, workdir.imported, old_imports)
    except (SyntaxError, ValueError, ImportError) as error:
        raise UserError(f"The code in {workdir} cannot be read: {error}") from error
    receipts, beside = Receipts("code"), beside.absolute()
    is_own, is_own_folder = (each in _named or each in receipts for each in (code.receipt(), code.receipt(beside)))
    if not (allowed or is_own):
        files = [str(workdir.code), *(str(workdir.imported / name) for name in sorted(code.files))]
        raise UserError(
            f"{workdir} holds code that no run of yours is known to have written, or that has changed since:"
            f"{bullets(files)}\nIt can do all that you can. Read it, and if you trust it, add --run_code=true."
        )
    # Others can put the user's own text beside further modules, or name any folder as the original's.
    code.beside = beside if allowed or is_own_folder else None
    log.info("Running %s, the code that came with it. --run_code=false refuses that.", workdir.code)
    _run(code, [code.folder if allowed else _private_copy(code), code.beside], beside)


def _private_copy(code: _Code) -> Path | None:
    """Copies the imported files to a folder that holds nothing else, where data workers can import them."""
    folder = state_root() / "imported" / code.receipt().hex()
    try:
        if not all((folder / name).exists() for name in code.files):
            code.write_files(folder)
    except OSError:
        return None
    return folder if code.files else None


def _read(path: Path, folder: Path, old_imports: bool = False) -> _Code:
    if not path.is_file():
        raise UserError(f"There is no experiment file {path}.")
    return _Code(path.absolute(), folder.absolute(), old_imports)


def _run(code: _Code, search: Sequence[Path | None], beside: Path) -> ModuleType:
    # Last on the path, for `importlib.import_module` and for imports inside a function that a worker runs.
    sys.path += [str(place) for place in search if place and str(place) not in sys.path]
    path, _loaded[code.path] = code.path, code
    try:
        return code.run()
    except ModuleNotFoundError as error:
        remedy = f"Install that, or put it in {beside}."
        if (error.name or "").partition(".")[0] in OLD_PACKAGES:
            remedy += " Kireji's own modules begin with `kireji.`, as in `kireji.models.layers.norms`."
        raise UserError(f"{path} imports {error.name}. {remedy}") from error
    except ImportError as error:
        if not code.old_imports:
            raise
        raise UserError(f"{path} cannot run: {error}. Edit that import.") from error


def _code_of(path: str) -> _Code:
    file = Path(path).absolute()
    return _loaded.get(file) or _Code(file, file.parent)


def text_of(path: str) -> bytes:
    """Returns the text of an experiment file and of the local files that it imports, as it was when they ran."""
    return _code_of(path).whole_text


def keep(path: str, workdir: Workdir) -> None:
    """Writes an experiment file and the local files that it imports, as they ran, into a workdir or an export."""
    code = _code_of(path)
    code.write_files(workdir.imported)
    write_atomically(workdir.code, code.text)


def adopt(path: str) -> None:
    """Records that a run of this user's trains with the code, so that stored copies of it run without a flag."""
    if code := _loaded.get(Path(path).absolute()):
        receipts = Receipts("code")
        receipts.add(code.receipt())
        receipts.add(code.receipt(code.beside))


def _choice() -> bool | None:
    return from_dict(bool | None, os.environ.get(_SWITCH) or None, "run_code")


@contextlib.contextmanager
def allowed(run_code: bool | None) -> Iterator[None]:
    """Allows or refuses all stored code; a refusal in force stays. Teachers and a sweep's trials inherit it."""
    before = os.environ.get(_SWITCH, "")
    if run_code is not None and _choice() is not False:
        os.environ[_SWITCH] = str(run_code)
    try:
        yield
    finally:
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
