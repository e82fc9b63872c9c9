"""Orbax checkpoints: flat names, no device axis, and a checksum that a restore verifies.

`checkpoints/<step>/` holds the items `weights`, `optimizer`, `progress` and, if it is on, `ema`.
Only host 0 uses this module, since the state is the same everywhere.
"""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from common.console import log
from common.errors import Fault, UserError, brief, bullets
from training.network import Weights
from training.step import State

Arrays = dict[str, np.ndarray]


class Damaged(UserError):
    """A checkpoint cannot be read back as it was saved."""


def _items(state: State) -> dict[str, Arrays]:
    optimizer = {"step": np.asarray(state.step)}
    for path, leaf in jax.tree.leaves_with_path(state.optimizer):
        # Optax's nesting is left out, so that the names outlast its releases and a change of clipping.
        named = [key for key in path if not isinstance(key, jax.tree_util.SequenceKey)]
        optimizer[jax.tree_util.keystr(tuple(named), simple=True, separator="/")] = np.asarray(leaf)
    return {"weights": state.weights.flat(), "optimizer": optimizer} | ({"ema": state.ema.flat()} if state.ema else {})


def _checksum(arrays: Arrays) -> int:
    crc = 0
    for name in sorted(arrays):
        crc = zlib.crc32(np.ascontiguousarray(arrays[name]).data, zlib.crc32(name.encode(), crc))
    return crc


def check_fit(found: Arrays, wanted: dict[str, Any], what: str) -> None:
    shapes = [{name: tuple(leaf.shape) for name, leaf in arrays.items()} for arrays in (found, wanted)]
    names = sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()})
    if names:
        lines = [f"{name}: saved {shapes[0].get(name)}, needed {shapes[1].get(name)}" for name in names]
        raise UserError(
            f"The saved {what} do not fit these settings:{bullets(lines, 5)}\n"
            "Undo the change, or start a new run from these weights with --model.pretrained=WORKDIR."
        )


class Checkpoints:
    def __init__(self, workdir: Path) -> None:
        self.folder = (workdir / "checkpoints").absolute()  # Orbax refuses relative paths.
        self._manager: Any = None
        self._keep: Callable[[list[int]], Collection[int]] = lambda steps: steps

    def steps(self) -> list[int]:
        """The finished checkpoints. One still being written has a suffix."""
        names = [path.name for path in self.folder.iterdir()] if self.folder.is_dir() else []
        return sorted(int(name) for name in names if name.isdecimal())

    def save(self, state: State, progress: dict[str, Any], keep: Callable[[list[int]], Collection[int]]) -> None:
        """Starts saving. Once that has succeeded, the steps that `keep` leaves out are deleted."""
        import orbax.checkpoint as ocp

        items = _items(state)
        progress = progress | {"checksums": {name: _checksum(arrays) for name, arrays in items.items()}}
        arguments = {name: ocp.args.PyTreeSave(arrays) for name, arrays in items.items()}
        with self._reporting():
            self._manager = self._manager or self._open_manager()
            self._manager.wait_until_finished()
            self._keep = keep
            self._manager.save(
                int(state.step), args=ocp.args.Composite(progress=ocp.args.JsonSave(progress), **arguments)
            )

    def wait(self) -> None:
        if self._manager:
            with self._reporting():
                self._manager.wait_until_finished()

    def poll(self) -> None:
        """Raises the error of a failed save, which otherwise stays hidden until the next."""
        if self._manager and not self._manager.is_saving_in_progress():
            self.wait()

    def close(self) -> None:
        self.wait()
        if self._manager:
            self._manager.close()
            self._manager = None

    def _open_manager(self) -> Any:
        import orbax.checkpoint as ocp

        class Policy:
            def should_preserve(_, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
                kept = self._keep(sorted(checkpoint.step for checkpoint in checkpoints))
                return [checkpoint.step in kept for checkpoint in checkpoints]

        self.folder.mkdir(exist_ok=True)
        options = ocp.CheckpointManagerOptions(
            preservation_policy=Policy(),
            create=False,
            cleanup_tmp_directories=True,
            lightweight_initialize=True,
            multiprocessing_options=_alone(),
        )
        handlers = {name: _tree_handler() for name in ("weights", "optimizer", "ema")}
        handlers["progress"] = ocp.JsonCheckpointHandler(multiprocessing_options=_alone())
        return ocp.CheckpointManager(self.folder, options=options, item_handlers=handlers)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, RuntimeError) as error:  # TensorStore reports a full disk as a ValueError.
            log.debug("Saving failed.", exc_info=True)
            self._manager = None
            raise Fault(
                f"Could not save a checkpoint in {self.folder}: {brief(error)}\n"
                "The disk may be full or read-only. Earlier checkpoints are intact: make room, then resume."
            ) from error

    def _read(self, step: int, names: Collection[str]) -> tuple[dict[str, Arrays], dict[str, Any]]:
        import orbax.checkpoint as ocp

        folder = self.folder / str(step)
        try:
            progress = ocp.JsonCheckpointHandler(multiprocessing_options=_alone()).restore(folder / "progress")
            checksums = {name: crc for name, crc in progress.pop("checksums").items() if name in names}
            items = {name: _tree_handler().restore(folder / name, args=ocp.args.PyTreeRestore()) for name in checksums}
        except Exception as error:  # What a damaged file raises depends on which file it is.
            raise Damaged(f"The checkpoint {folder} is damaged: {brief(error)}") from error
        if any(_checksum(items[name]) != crc for name, crc in checksums.items()):
            raise Damaged(f"The checkpoint {folder} is damaged: its checksum does not match.")
        return items, progress

    def weights(self, step: int, ema: bool) -> tuple[Weights, bool]:
        """The step's weights, and whether they are the EMA. A step from before it was switched on has none."""
        items = (self._read(step, ["ema"])[0] if ema else {}) or self._read(step, ["weights"])[0]
        return Weights.from_flat(*items.values()), "ema" in items

    def restore_latest(self, blank: State) -> tuple[State, dict[str, Any]] | None:
        """The newest intact state and its progress. Damaged ones after it are renamed, never deleted."""
        damaged: list[int] = []
        for step in reversed(self.steps()):
            try:
                items, progress = self._read(step, ("weights", "optimizer", "ema"))
            except Damaged as error:
                log.warning("%s", error)
                damaged.append(step)
                continue
            state = _as_state(items, blank)
            for bad in damaged:
                names = (self.folder.parent / "damaged" / f"{bad}-{n}" for n in itertools.count(1))
                aside = next(path for path in names if not path.exists())
                aside.parent.mkdir(exist_ok=True)
                (self.folder / str(bad)).rename(aside)
                log.warning("Falling back to step %d. The damaged step %d is kept in %s.", step, bad, aside)
            return state, progress
        if damaged:
            raise UserError(f"Every checkpoint in {self.folder} is damaged. Restore a copy, or use a new workdir.")
        return None


def _as_state(items: dict[str, Arrays], blank: State) -> State:
    wanted = _items(blank)
    check_fit(items["weights"], wanted["weights"], "weights")
    check_fit(items["optimizer"], wanted["optimizer"], "optimizer statistics")
    step, *leaves = (items["optimizer"][name] for name in wanted["optimizer"])
    optimizer = jax.tree.unflatten(jax.tree.structure(blank.optimizer), leaves)
    ema = Weights.from_flat(items.get("ema", items["weights"])) if blank.ema else None
    return State(step, Weights.from_flat(items["weights"]), optimizer, ema)


def _alone() -> Any:
    import orbax.checkpoint as ocp

    return ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0}, barrier_sync_key_prefix="lead")


def _tree_handler() -> Any:
    import orbax.checkpoint as ocp

    # Trained weights hardly compress, and trying costs more than writing them.
    return ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=_alone())
