"""Orbax checkpoints: flat names, no device axis, and a checksum that a restore verifies.

`checkpoints/<step>/` holds the items `weights`, `optimizer`, `progress` and, if it is on, `ema`.
Only host 0 uses this module, since the state is the same everywhere.
"""

import contextlib
import re
import tempfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kireji.common.errors import UserError, brief, bullets
from kireji.training.network import Weights
from kireji.training.state import State
from kireji.training.workdir.layout import Damaged

Arrays = dict[str, np.ndarray]
Progress = dict[str, Any]
ITEMS = ("weights", "optimizer", "ema")


def checksum(arrays: Arrays) -> int:
    crc = 0
    for name in sorted(arrays):
        crc = zlib.crc32(np.ravel(arrays[name]).view(np.uint8).data, zlib.crc32(name.encode(), crc))
    return crc


def write(folder: Path, state: State, progress: Progress) -> None:
    """Writes a checkpoint. The folder appears whole or not at all."""
    import orbax.checkpoint as ocp

    items = jax.tree.map(np.asarray, _items(state))  # Orbax would give a NumPy scalar back as a Python number.
    progress = progress | {"checksums": {name: checksum(arrays) for name, arrays in items.items()}}
    handlers = ocp.handlers.DefaultCheckpointHandlerRegistry()
    handlers.add("progress", ocp.args.JsonSave, _json_handler())
    for name in items:
        handlers.add(name, ocp.args.PyTreeSave, _tree_handler())
    options = ocp.CompositeOptions(multiprocessing_options=_alone())
    handler = ocp.CompositeCheckpointHandler(composite_options=options, handler_registry=handlers)
    trees = {name: ocp.args.PyTreeSave(arrays) for name, arrays in items.items()}
    folder.parent.mkdir(exist_ok=True)
    with _plainly_named(folder.parent) as parent, ocp.Checkpointer(handler, multiprocessing_options=_alone()) as saver:
        saver.save(parent / folder.name, args=ocp.args.Composite(progress=ocp.args.JsonSave(progress), **trees))


def read(folder: Path, names: Collection[str] = ITEMS) -> tuple[dict[str, Arrays], Progress]:
    """Reads and verifies those of the named items that the checkpoint has."""
    try:
        with _plainly_named(folder) as plain:
            progress = _json_handler().restore(plain / "progress")
            checksums = {name: crc for name, crc in progress.pop("checksums").items() if name in names}
            items = {name: jax.tree.map(_as_array, _read_item(plain / name, folder / name)) for name in checksums}
    except Exception as error:  # What a damaged file raises depends on which file it is.
        raise Damaged(f"The checkpoint {folder} is damaged: {brief(error)}") from error
    if any(checksum(items[name]) != crc for name, crc in checksums.items()):
        raise Damaged(f"The checkpoint {folder} is damaged: its checksum does not match.")
    return items, progress


def read_weights(folder: Path, ema: bool) -> tuple[Weights, bool]:
    """Reads the weights, and says whether they are the EMA. A step from before it was switched on has none."""
    if ema and (items := read(folder, ["ema"])[0]):
        return Weights.from_flat(items["ema"]), True
    return Weights.from_flat(read(folder, ["weights"])[0]["weights"]), False


def as_state(items: dict[str, Arrays], spec: State) -> State:
    wanted = _items(spec)
    check_fit(items["weights"], wanted["weights"], "weights")
    check_fit(items["optimizer"], wanted["optimizer"], "optimizer statistics")
    optimizer = dict(items["optimizer"])
    ema = Weights.from_flat(items.get("ema", items["weights"])) if spec.ema else None
    return State(optimizer.pop("step"), Weights.from_flat(items["weights"]), optimizer, ema)


def check_fit(found: Arrays, wanted: dict[str, Any], what: str) -> None:
    saved, needed = ({name: tuple(leaf.shape) for name, leaf in arrays.items()} for arrays in (found, wanted))
    misfits = [name for name in sorted(saved | needed) if saved.get(name) != needed.get(name)]
    if lines := [f"{name}: saved {saved.get(name)}, needed {needed.get(name)}" for name in misfits]:
        raise UserError(
            f"The saved {what} do not fit these settings:{bullets(lines, 5)}\n"
            "Undo the change, or start a new run from these weights with --model.pretrained=WORKDIR."
        )


def _items(state: State) -> dict[str, Arrays]:
    items = {"weights": state.weights.flat(), "optimizer": {"step": np.asarray(state.step)} | state.optimizer}
    return items | ({"ema": state.ema.flat()} if state.ema else {})


def _as_array(leaf: Any) -> np.ndarray:
    """Restores the type of a single number, which older checkpoints do not store."""
    return np.asarray(leaf, {float: np.float32, int: np.int32}.get(type(leaf)))


def _read_item(plain: Path, folder: Path) -> Arrays:
    import orbax.checkpoint as ocp

    if (plain / "manifest.ocdbt").exists():
        return _tree_handler().restore(plain, args=ocp.args.PyTreeRestore())
    with tempfile.TemporaryDirectory() as mended:
        for path in (plain / "_METADATA", *_unmerged(folder.absolute()).iterdir()):
            Path(mended, path.name).symlink_to(path)
        return _tree_handler().restore(Path(mended), args=ocp.args.PyTreeRestore())


def _unmerged(item: Path) -> Path:
    """Finds the arrays that Orbax left unmerged under a path that it took for a pattern, or that had a backslash."""
    if (item / "ocdbt.process_0").exists() or "\\" not in str(item):
        return item / "ocdbt.process_0"
    draft = f"{item.parent}.orbax-checkpoint-tmp/{item.name}.orbax-checkpoint-tmp/ocdbt.process_0"
    return Path(draft.replace("\\", "/"))


@contextlib.contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """An absolute path that Orbax cannot take for a pattern or a URL: the folder's own, or a link to it."""
    folder = folder.absolute()
    if re.fullmatch(r"[\w/.,=@ -]+", str(folder), re.ASCII) and ".." not in folder.parts:
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "link")
        link.symlink_to(folder)
        yield link


def _alone() -> Any:
    import orbax.checkpoint as ocp

    return ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0}, barrier_sync_key_prefix="lead")


def _json_handler() -> Any:
    import orbax.checkpoint as ocp

    return ocp.JsonCheckpointHandler(multiprocessing_options=_alone())


def _tree_handler() -> Any:
    import orbax.checkpoint as ocp

    # Trained weights hardly compress, and trying costs more than writing them.
    return ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=_alone())
