"""Finds or downloads a TFDS dataset, and opens its splits for random access."""

import contextlib
import functools
import os
import sys
import threading
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
from humanize import naturalsize

from kireji.common.cache import DOWNLOADS, Entry, cache_root
from kireji.common.console import interactive, log
from kireji.common.errors import UserError, brief
from kireji.common.files import exclusively
from kireji.data.formats.records import Shards, raise_open_file_limit

_OTHERWISE = "Pass --data.dir=FOLDER if you have the data, or --data.fake=true to try without it."


@functools.cache
def tensorflow() -> Any:
    """Imports TensorFlow, and keeps it away from the accelerators, whose memory JAX needs."""
    import tensorflow as tf

    for kind in ("GPU", "TPU"):
        try:
            tf.config.set_visible_devices([], kind)
        except RuntimeError:  # The caller's own code has started TensorFlow already.
            log.debug("Could not hide the %s from TensorFlow.", kind)
    return tf


@functools.cache
def tfds() -> Any:
    import tensorflow_datasets as module

    # Otherwise TFDS asks Google's storage about every dataset, which stalls for minutes offline.
    module.core.utils.gcs_utils._is_gcs_disabled = True
    raise_open_file_limit()
    return module


def as_path(folder: str) -> Any:
    from etils import epath

    return epath.Path(folder) if "://" in folder else Path(folder).expanduser()


def find(name: str, folder: str) -> Any | None:
    """Finds the builder of `name[/config][:version]` in a data directory, or in its or a version's folder."""
    name, _, version = name.partition(":")
    root = as_path(folder)
    if root == cache_root() / DOWNLOADS:
        Entry(root).hold()
    for base in (root / name, root):
        patterns = ("", "[0-9]*.*.*/", "*/[0-9]*.*.*/") if base != root or root.name == name else ("", "[0-9]*.*.*/")
        found = [info.parent for p in patterns for info in base.glob(f"{p}dataset_info.json")] if base.exists() else []
        found = [path for path in found if "incomplete" not in path.name and version in ("", path.name)]
        if len({path.parent for path in found}) > 1:
            configs = ", ".join(sorted({f"{name}/{path.parent.name}" for path in found}))
            raise UserError(f"{base} holds several configs. Name one with --data.name: {configs}.")
        if found:
            newest = max(found, key=lambda path: [part.zfill(9) for part in path.name.split(".")])
            builder = tfds().builder_from_directory(newest)
            return builder if builder.name == name.split("/")[0] else None
    return None


def default_folder() -> str:
    return os.environ.get("TFDS_DATA_DIR") or str(cache_root() / DOWNLOADS)


def find_or_download(name: str, folder: str | None, manual_dir: str | None = None) -> Any:
    """Opens what is in `folder`. Without one, downloads into the cache if need be."""
    if builder := find(name, folder or default_folder()):
        return builder
    if folder and not manual_dir:
        raise UserError(f"--data.dir: {folder} holds no prepared TFDS dataset {name}. Leave it out to download one.")
    tensorflow()
    try:
        builder_class = tfds().core.registered.imported_builder_cls(name.partition(":")[0].split("/")[0])
    except tfds().core.DatasetNotFoundError as error:
        raise UserError(f"TFDS has no dataset {name!r}. Check --data.name. {_OTHERWISE}") from error
    if builder_class.MANUAL_DOWNLOAD_INSTRUCTIONS and not manual_dir:
        steps = " ".join(builder_class.MANUAL_DOWNLOAD_INSTRUCTIONS.split())
        raise UserError(
            f"{name} needs a manual download. {steps} Name that folder with --data.manual_dir. {_OTHERWISE}"
        )
    try:
        _download(tfds().builder(name, data_dir=folder or default_folder()), manual_dir)
    except Exception as error:  # Builders are free to raise anything.
        raise UserError(f"Could not download and prepare {name}: {brief(error)}\n{_OTHERWISE}") from error
    return find(name, folder or default_folder())


def _download(builder: Any, manual_dir: str | None) -> None:
    if not manual_dir:
        for url in _urls(builder)[:1]:
            _probe(url)
    log.info("Downloading and preparing %s in %s. This happens once.", builder.name, builder.data_dir)
    if size := sum(info.size for info in (builder.url_infos or {}).values()):
        log.info("The download is %s. Unpacking and preparing it each take about as much again.", naturalsize(size))
    if not interactive():
        tfds().disable_progress_bar()
    config = tfds().download.DownloadConfig(manual_dir=manual_dir, try_download_gcs=False)
    cache_root().mkdir(parents=True, exist_ok=True)
    with exclusively(cache_root() / f"{builder.name}.lock"), contextlib.redirect_stdout(sys.stderr):
        builder.download_and_prepare(download_config=config)


def _urls(builder: Any) -> list[str]:
    return list(builder.url_infos or ())


def _probe(url: str, seconds: float = 12) -> None:
    """Fails fast where TFDS would wait for ever. A thread bounds the name look-up as well."""
    outcome: list[Exception | None] = []

    def ask() -> None:
        try:
            request = urllib.request.Request(url, headers={"User-Agent": "kireji"})
            urllib.request.urlopen(request, timeout=seconds).close()
            outcome.append(None)
        except Exception as error:
            outcome.append(error)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome or outcome[0]:
        raise OSError(f"{url}: {outcome[0] if outcome else f'no answer in {seconds:.0f} s'}")


def open_split(builder: Any, expression: str, label_key: str = "label") -> tuple[Shards, np.ndarray]:
    """Returns the records that an expression such as `train[:90%]` touches, and the indices it selects."""
    try:
        parts = builder.info.splits[expression].file_instructions
    except (KeyError, ValueError, AssertionError) as error:
        names = ", ".join(builder.info.splits)
        raise UserError(f"{builder.name} has no split {expression!r} ({brief(error)}). It has: {names}.") from error
    counts = {part.filename: part.examples_in_shard for part in parts}
    records = Shards([as_path(file) for file in counts], label_key)
    for (file, count), held in zip(counts.items(), np.diff(records.starts), strict=True):
        if held != count:
            raise UserError(f"{file} is truncated: it has {held} of {count} examples. Copy or prepare it again.")
    starts = dict(zip(counts, records.starts, strict=False))
    counts_taken = [part.take if part.take >= 0 else part.examples_in_shard - part.skip for part in parts]
    spans = [starts[part.filename] + part.skip + np.arange(n) for part, n in zip(parts, counts_taken, strict=True)]
    return records, np.concatenate(spans)
