"""Writes docs/api.md from the docstrings of `kireji.__all__`. Run it as `python docs/write_api.py`."""

import ast
import dataclasses
import functools
import inspect
import itertools
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
_INTRODUCTION = """# Python API

Every name in `kireji.__all__`. `python docs/write_api.py` writes this page from the docstrings, so edit those.

A class lists the members that it adds or changes, and links to its base for the others. A part's fields are also its
flags, as in `--model.norm`. Among the types, `Count` is an integer from 1, `Natural` one from 0, `Amount` a float from
0, `Fraction` one from 0 to 1, and `Rate` one below 1."""
# The first package that holds a name's module gives its section.
_SECTIONS = {
    "kireji.data": "Data",
    "kireji.models": "Models",
    "kireji.training.tasks": "Tasks and losses",
    "kireji.training.objectives": "Objectives",
    "kireji.training.planning": "Planning",
    "kireji": "Experiments and runs",
}
_SHARED = "Shared fields"


@functools.cache
def _definitions(module: str) -> dict[str, Any]:
    body = ast.parse(inspect.getsource(sys.modules[module])).body
    return {node.name: node for node in body if isinstance(node, ast.ClassDef | ast.FunctionDef)}


def _markdown(docstring: str) -> str:
    """Turns the indented sections of a docstring into a code block, a list or a paragraph."""

    def section(match: re.Match) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title.startswith("Example"):
            return f"```{'pycon' if body.startswith('>>>') else 'python'}\n{body}\n```\n\n"
        items, count = re.subn(r"^(\w+): ", r"- `\1`: ", re.sub(r"\n +", " ", body), flags=re.M)
        return f"{title}:\n\n{items}\n\n" if count else f"{title}: {items}\n\n"

    return re.sub(r"^(\w+):\n((?:    .*\n|\n)+)", section, docstring + "\n", flags=re.M).strip()


def _signature(name: str, node: ast.FunctionDef) -> str:
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args).replace("=", " = "))
    is_property = any("property" in ast.unparse(decorator) for decorator in node.decorator_list)
    return name + f"({arguments})" * (not is_property) + (f" -> {ast.unparse(node.returns)}" if node.returns else "")


def _attributes(cls: type, node: ast.ClassDef) -> Iterator[str]:
    """Yields a table row for each field, and for each class variable that has a docstring."""
    fields = {field.name: field for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}
    for line, after in itertools.pairwise([*node.body, None]):
        if not isinstance(line, ast.AnnAssign):
            continue
        name, default = ast.unparse(line.target), ast.unparse(line.value) if line.value else ""
        text = after.value.value if isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant) else ""
        if name in fields and isinstance(fields[name].default, str | int | float | None):
            default = repr(fields[name].default)
        elif default.startswith("setting("):
            default = "".join(map(ast.unparse, line.value.args))
        if not name.startswith("_") and (text or name in fields or name in getattr(cls, "_fields", ())):
            code = [cell and f"`{cell}`" for cell in (name, ast.unparse(line.annotation), default)]
            yield "| " + " | ".join(cell.replace("|", r"\|") for cell in (*code, " ".join(text.split()))) + " |"


def _bases(cls: Any) -> list[type]:
    """The ancestors that are Kireji's own dataclasses, nearest first."""
    ancestors = getattr(cls, "__mro__", ())[1:]
    return [base for base in ancestors if base.__module__.startswith("kireji.") and dataclasses.is_dataclass(base)]


def _entry(value: Any, public: list[Any]) -> Iterator[str]:
    def title(each: Any) -> str:
        return "kireji." * (each in public) + each.__name__

    node = _definitions(value.__module__)[value.__name__]
    yield f"### `{title(value)}`"
    if isinstance(node, ast.FunctionDef):
        yield f"`{_signature(node.name, node)}`"
    facts = [f"Base: [`{title(base)}`](#{title(base).lower().replace('.', '')})." for base in _bases(value)[:1]]
    yield " ".join(facts + ([f"Kind: `{value.kind}`."] if isinstance(vars(value).get("kind"), str) else []))
    yield _markdown(ast.get_docstring(node) or "")
    if isinstance(node, ast.FunctionDef):
        return
    if rows := list(_attributes(value, node)):
        yield "\n".join(["| Field | Type | Default | Meaning |", "|---|---|---|---|", *rows])
    for method in node.body if value in public else ():
        if not isinstance(method, ast.FunctionDef):
            continue
        text = ast.get_docstring(method)
        if method.name == "__init__" or text and re.match("[a-z]|__call__", method.name):
            yield f"**`{_signature(method.name, method)}`**" + (f"\\\n{_markdown(text)}" if text else "")


def page() -> str:
    import kireji

    public = [getattr(kireji, name) for name in kireji.__all__]
    sections: dict[str, list[Any]] = {title: [] for title in (_SECTIONS["kireji"], *_SECTIONS.values())}
    for value in public:
        sections[next(_SECTIONS[key] for key in _SECTIONS if value.__module__.startswith(key))].append(value)
    used = [base for value in public for base in _bases(value)] + [type(kireji.Experiment.wandb)]
    sections[_SHARED] = [value for value in dict.fromkeys(used) if value not in public]
    blocks = [_INTRODUCTION, " · ".join(f"[{title}](#{title.lower().replace(' ', '-')})" for title in sections)]
    for title, values in sections.items():
        blocks += [f"## {title}", "These classes are not public names, but their fields are." * (title == _SHARED)]
        blocks += [block for value in values for block in _entry(value, public)]
    return "\n\n".join(filter(None, blocks)) + "\n"


if __name__ == "__main__":
    sys.path.insert(0, str(PAGE.parent.parent))
    PAGE.write_text(page(), "utf-8")
