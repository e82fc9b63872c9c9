import errno
import os
import shutil
import sys
import time

import numpy as np
import pytest

import kireji
from kireji.common import cache
from kireji.common.cache import announce, cached, cached_json, digest
from kireji.data.cache import Store, decode_once, hashed, stamps
from tests.helpers import ROOT, finish, ok, refused, spawned

CONTENT = bytes(range(256)) * 40


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("KIREJI_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Builder:
    def __init__(self):
        self.builds = 0

    def __call__(self, folder):
        self.builds += 1
        for name in "ab":
            (folder / name).write_bytes(CONTENT)


def let_go():
    """As if this process had ended."""
    while cache._held:
        os.close(cache._held.pop())


def zero_the_middle(path):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(16))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGES = {
    "zeroed": lambda folder: (folder / "b").write_bytes(bytes(len(CONTENT))),
    "partly zeroed, keeping its date": lambda folder: zero_the_middle(folder / "b"),
    "truncated": lambda folder: (folder / "b").write_bytes(CONTENT[:100]),
    "missing": lambda folder: (folder / "b").unlink(),
    "folder missing": shutil.rmtree,
    "seal zeroed": lambda folder: folder.with_suffix(".seal").write_bytes(bytes(50)),
    "seal missing": lambda folder: folder.with_suffix(".seal").unlink(),
}


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_built_again_once(damage, large, monkeypatch):
    if large:
        monkeypatch.setattr(cache, "ALWAYS_READ", 100)
    build = Builder()
    folder = cached("things", 1, build)
    time.sleep(0.02)  # File times are coarse.
    DAMAGES[damage](folder)
    for _ in range(2):
        assert (cached("things", 1, build) / "b").read_bytes() == CONTENT
    assert build.builds == 2


def test_a_large_entry_is_read_only_where_it_was_touched(monkeypatch):
    monkeypatch.setattr(cache, "ALWAYS_READ", 100)
    build, read, mark = Builder(), [], cache._mark
    folder = cached("things", 1, build)
    monkeypatch.setattr(cache, "_mark", lambda path: read.append(path.name) or mark(path))
    cached("things", 1, build)
    assert read == []
    time.sleep(0.02)
    (folder / "b").touch()
    for _ in range(2):
        cached("things", 1, build)
    assert read == ["b"] and build.builds == 1


def test_an_entry_from_before_seals_is_not_trusted(root, capsys):
    (folder := root / "things" / digest(1)).mkdir(parents=True)
    (folder / "b").write_bytes(bytes(len(CONTENT)))
    assert (cached("things", 1, Builder()) / "b").read_bytes() == CONTENT
    assert "no checksums" in capsys.readouterr().err


def decode(number):
    return {"inputs": np.full((100, 100), number, np.uint8), "hash": hashed(bytes([number]))}


def decode_case(number):
    return decode(number) | {"mask": np.zeros((100, 100), np.uint8)}


def test_decoded_arrays_say_their_size_and_come_back_after_damage(root, capsys):
    decode_once("arrays", 1, range(1, 11), decode)
    assert "Caching 100.2 kB" in capsys.readouterr().err
    (path,) = root.glob("arrays/*/inputs.npy")
    zero_the_middle(path)
    arrays, _ = decode_once("arrays", 1, range(1, 11), decode)
    np.testing.assert_array_equal(arrays["inputs"].min(axis=(1, 2)), range(1, 11))


def test_stored_cases_say_their_size_and_come_back_after_damage(capsys):
    store = Store("cases", 1, range(1, 11), decode_case)
    written = sum(path.stat().st_size for path in store.folder.iterdir())
    said = capsys.readouterr().err.split("Caching about ")[1].split(" kB")[0]
    assert float(said) * 1000 == pytest.approx(written, rel=0.02)
    (store.folder / "cases").write_bytes(b"")
    assert (Store("cases", 1, range(1, 11), decode_case).column(3, "inputs") == 4).all()


def test_what_cannot_fit_is_refused_before_it_is_written():
    with pytest.raises(kireji.UserError, match=r"needs 1.0 EB.*KIREJI_CACHE"):
        cached("things", 1, lambda draft: announce(draft, 10**18))


def test_a_failed_build_publishes_nothing(root):
    def build(folder):
        (folder / "half").touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(kireji.UserError, match="KIREJI_CACHE"):
        cached("things", 1, build)
    assert [path.suffix for path in (root / "things").iterdir()] == [".lock"]


@pytest.mark.slow
def test_several_processes_fill_one_cache_once():
    script = """if True:
        import time
        from kireji.common.cache import cached

        def build(folder):
            print("built")
            for part in "ab":
                time.sleep(0.5)
                (folder / part).touch()

        assert len(list(cached("shared", 1, build).iterdir())) == 2
    """
    options = {"program": [sys.executable, "-c", script], "cwd": ROOT}
    with spawned(**options) as a, spawned(**options) as b, spawned(**options) as c:
        outcomes = [finish(process) for process in (a, b, c)]
    assert [outcome.status for outcome in outcomes] == [0, 0, 0]
    assert "".join(outcome.out for outcome in outcomes) == "built\n"


def test_the_command_lists_and_clears_only_what_is_ours_and_idle(root):
    idle = cached("things", [("/data/pets/a.png", 1), ("/data/pets/b/c.png", 2)], Builder())
    let_go()
    live = cached("things", 2, Builder())
    kept = [root / "notes/mine.lock", root / f"notes/{digest(3)}/mine", root / "tfds/mnist/shard"]
    for path in kept:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")

    lines = {line.split()[0]: line for line in ok("cache").out.splitlines()}
    assert "20.5 kB" in lines[f"things/{idle.name}"] and lines[f"things/{idle.name}"].endswith("/data/pets")
    assert "in use" in lines[f"things/{live.name}"] and "in use" not in lines[f"things/{idle.name}"]
    assert "Did you mean things?" in refused("cache", "--clear", "thnigs")
    assert "Freed 0" in ok("cache", "--clear", "--unused_days=1").out

    cleared = ok("cache", "--clear")
    assert "Freed 20.5 kB" in cleared.out and live.name in cleared.err
    assert not list(root.glob(f"things/{idle.name}*")) and (live / "b").read_bytes() == CONTENT
    assert all(path.exists() for path in kept)
    ok("cache", "--clear", "tfds")
    assert [path.exists() for path in kept] == [True, True, False]


def test_verifying_finds_damage_that_left_no_trace(monkeypatch):
    monkeypatch.setattr(cache, "ALWAYS_READ", 100)
    sound, rotten = (cached("things", key, Builder()) for key in (1, 2))
    let_go()
    marks = cache.Seal.read(rotten.with_suffix(".seal")).marks
    marks["b"] = cache.Mark(marks["b"].size, marks["b"].checksum + 1, marks["b"].changed)
    cache.Seal(marks).write(rotten.with_suffix(".seal"))
    assert f"{rotten.name} is damaged: b has changed" in ok("cache", "--verify").out
    assert sound.exists() and not rotten.exists()


def test_a_file_rewritten_with_the_same_size_and_date_is_surveyed_again(tmp_path):
    file, surveys = tmp_path / "mask.bmp", []

    def survey():
        surveys.append(file.read_text())
        return surveys[-1]

    for text in ("old", "new"):
        time.sleep(0.02)  # The kernel's clock for files ticks every few milliseconds.
        file.write_text(text)
        os.utime(file, (315532800, 315532800))
        assert [cached_json("surveys", stamps([file]), survey) for _ in range(2)] == [text, text]
    assert surveys == ["old", "new"]
