"""The manual: its links, its generated reference, its tutorial, and the examples that no other test runs."""

import json
import re
import runpy
from collections import Counter

import numpy as np
import pytest

import kireji
from tests.helpers import ROOT, documented, everything, photo, save, source, tiny

TUTORIAL = ROOT / "docs/tutorial.ipynb"
CELLS = json.loads(TUTORIAL.read_text())["cells"]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), TUTORIAL]


def prose(page):
    if page == TUTORIAL:
        return "\n".join("".join(cell["source"]) for cell in CELLS if cell["cell_type"] == "markdown")
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    def resolves(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not resolves(link)] == []


def test_the_readme_links_every_page():
    linked = {ROOT / link for link in links(ROOT / "README.md")}
    assert {page for page in PAGES if page.parent != ROOT} <= linked


def test_the_reference_follows_the_docstrings():
    script = runpy.run_path(str(ROOT / "docs/write_api.py"))
    is_current = script["PAGE"].read_text("utf-8") == script["page"]()
    assert is_current, "docs/api.md is stale. Run: python docs/write_api.py"


def test_the_tutorial_is_committed_without_outputs():
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in CELLS)


@pytest.mark.slow
def test_the_tutorial_runs_from_top_to_bottom(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split, numbers in {"trainval": range(30, 50), "test": range(50, 54)}.items():
        for i in numbers:
            save(photo(i), tmp_path / f"pets/images/Bengal_{i}.jpg")
            trimap = np.tile(np.uint8([1, 2, 3]).repeat(16), (40, 1))
            save(trimap, tmp_path / f"pets/annotations/trimaps/Bengal_{i}.png")
        (tmp_path / f"pets/annotations/{split}.txt").write_text("".join(f"Bengal_{i}\n" for i in numbers))
    encoder = {"patch": 4, "width": 16, "depth": 1, "heads": 2, "mlp": 16}
    small = {f"model.encoder.{key}": value for key, value in encoder.items()}
    small |= {"data.dir": "pets", "data.size": 16, "model.pretrained": "none", "model.features": 4}
    small |= {"train.steps": 4, "train.eval_every": 2, "train.log_every": 2, "train.batch_size": 1}
    monkeypatch.setattr(kireji.Block, "family", dict(kireji.Block.family))  # Its block must not outlive the test.

    names = {"__name__": "__main__"}
    for cell in CELLS:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), names)
        if "parameters" in cell["metadata"].get("tags", ()):
            names["SETTINGS"] |= small
    assert names["model"].experiment.model.block.kind == "gated"
    assert [trace.x for trace in names["figure"].data] == [(2, 4)] * 3
    assert names["mask"].shape == (300, 400)


def test_the_documented_reader_serves_images_and_masks(tmp_path, monkeypatch):
    monkeypatch.setattr(kireji.Reader, "family", dict(kireji.Reader.family))
    (file := tmp_path / "npy_reader.py").write_text(documented("images.md")[0]["npy_reader.py"])
    mask = np.tile(np.uint8([0, 1]).repeat(8), (16, 1))
    for i in range(10):
        for folder, array in {"images": np.asarray(photo(i, (16, 16))), "masks": mask}.items():
            (tmp_path / "data" / folder).mkdir(parents=True, exist_ok=True)
            np.save(tmp_path / f"data/{folder}/{i}.npy", array)
    splits = source(file, dir=tmp_path / "data", size=16).load()
    assert splits.inferred["reader"] == "npy" and (len(splits.train), len(splits.valid)) == (8, 2)
    for name, (inputs, targets) in everything(splits, "valid").items():
        assert np.array_equal(inputs, np.load(tmp_path / "data" / name)) and np.array_equal(targets, mask)


@pytest.mark.slow
def test_the_documented_arrays_train(tmp_path):
    (example,) = (block for block in documented("own-data.md")[1] if "kireji.Arrays" in block)
    exec(example, names := {})
    run = kireji.train(tiny(names["experiment"], {"data.size": 32}), tmp_path / "run", devices=1)
    assert "valid/accuracy" in run.summary and kireji.load(run.workdir).experiment.data.classes == ("cat", "dog")
