"""On pure noise no sequence of ordinary commands scores above chance: no score counts what the weights have seen."""

import csv
import json
import shutil

import numpy as np
import pytest

import kireji
from kireji.data.seen import Seen, identify, ids_of
from tests.helpers import EXACT, ROOT, TINY, cli, ok, refused, save

pytestmark = pytest.mark.slow
SMALL = [
    *TINY, EXACT, "--data.size=8", "--model.encoder.patch=4", "--train.batch_size=8", "--train.eval_batch_size=16",
    "--train.steps=2", "--train.eval_every=2", "--model.pretrained=none",
]  # fmt: skip


def noise(seed):
    return np.random.default_rng(seed).integers(0, 256, (8, 8, 3), np.uint8)


def write_noise(root, seeds):
    for seed in seeds:
        save(noise(seed), root / f"{'ab'[seed % 2]}/n{seed}.png")
    return root


def flags(data, *more):
    return ["--experiment=vit_folder", *SMALL, f"--data.dir={data}", "--data.test_fraction=0.2", *more]


def train(data, run, *more):
    return cli(*flags(data, *more), f"--workdir={run}", "--devices=1")


def contents(run, data, split):
    """The pixels of the examples that a run scored, or with `train`, of all the others."""
    scored = {s: {row["name"] for row in rows(run / f"scores/{s}.csv")} for s in ("valid", "test")}
    everything = {path.relative_to(data).as_posix() for path in data.glob("*/*.png")}
    return {(data / name).read_bytes() for name in scored.get(split, everything - scored["valid"] - scored["test"])}


def rows(table):
    return list(csv.DictReader(table.read_text().splitlines()))


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    root = tmp_path_factory.mktemp("seen")
    assert train(write_noise(root / "data", range(50)), root / "run").status == 0
    ok("export", f"--workdir={root}/run", f"--output={root}/export")
    return root


@pytest.mark.parametrize(
    "more",
    [
        ["--model.pretrained={}/run"],
        ["--model.pretrained={}/export"],
        ["--objective.kind=distillation", "--objective.teacher={}/export"],
    ],
)
def test_weights_from_another_fold_are_refused(more, first):
    asked = ["prepare", *flags(first / "data", *(flag.format(first) for flag in more))]
    assert "Left out" not in ok(*asked).err
    assert "8 of the 8 valid examples have shaped" in refused(*asked, "--data.fold=1")
    ok(*asked, "--data.fold=1", "--data.score_seen=true")


def test_a_record_is_by_content_is_inherited_and_has_no_names_in_an_export(first, tmp_path):
    assert set(np.load(first / "export/examples.npz")) == {"trained", "picked"}
    data = write_noise(tmp_path / "data/train", range(100, 120)).parent
    write_noise(data / "test", range(200, 206))
    (data / "test/a/renamed.png").write_bytes(min(contents(first / "run", first / "data", "train")))
    (data / "test/a/picked.png").write_bytes(min(contents(first / "run", first / "data", "valid")))
    said = train(data, tmp_path / "second", f"--model.pretrained={first}/export").err
    assert "2 of the 8 test examples have shaped" in said
    assert json.loads((tmp_path / "second/summary.json").read_text())["test/examples"] == 6
    assert "already finished" in ok(f"--workdir={tmp_path}/second", "--accept_changes", "--devices=1").err
    grandchild = flags(first / "data", "--data.fold=1", f"--model.pretrained={tmp_path}/second")
    assert "8 of the 8 valid" in refused("prepare", *grandchild)


def test_pretraining_without_labels_counts(first, tmp_path):
    small = ["--model.decoder_width=8", "--model.decoder_depth=1", *SMALL, f"--data.dir={first}/data"]
    ok("--experiment=vit_mae", *small, f"--workdir={tmp_path}", "--devices=1")
    assert "examples have shaped" in refused("prepare", *flags(first / "data", f"--model.pretrained={tmp_path}"))


def test_an_ensemble_of_folds_is_scored_on_test_alone(first, tmp_path):
    assert train(first / "data", tmp_path, "--data.fold=1").status == 0
    both = ["evaluate", f"--workdir={first}/run", f"--workdir={tmp_path}", "--devices=1"]
    assert json.loads(ok(*both).out)["test/examples"] == 10
    assert "8 of the 8 valid" in refused(*both, "--split=valid")


@pytest.mark.parametrize("seed", range(3))
def test_no_score_counts_a_trained_example_whatever_is_done_to_the_files(seed, first, tmp_path):
    rng, data = np.random.default_rng(seed), shutil.copytree(first / "data", tmp_path / "data")
    run = shutil.copytree(first / "run", tmp_path / "run")
    trained, valid = (contents(run, data, split) for split in ("train", "valid"))
    for turn in range(12):
        victim = rng.choice(sorted(data.glob("*/*.png")))
        match rng.integers(5):
            case 0:
                write_noise(data, [1000 + turn])
            case 1:
                victim.rename(victim.with_name(f"renamed{turn}.png"))
            case 2:
                shutil.copy(victim, victim.with_name(f"copy{turn}.png"))
            case 3:
                victim.unlink()
            case 4:
                save(noise(2000 + turn), victim)
    for workdir in (run, first / "export"):
        table = tmp_path / f"{workdir.name}.csv"
        asked = [f"--workdir={workdir}", f"--data.dir={data}", "--split=valid", f"--output={table}", "--devices=1"]
        if (outcome := cli("evaluate", *asked)).status:
            assert workdir != run and "have shaped" in outcome.err
            continue
        scored = {(data / row["name"]).read_bytes() for row in rows(table)}
        assert not scored & trained
        assert workdir != run or scored >= valid & {path.read_bytes() for path in data.glob("*/*.png")}

    assert train(data, run, "--train.steps=3", "--accept_changes").status == 0
    assert not (contents(run, data, "valid") | contents(run, data, "test")) & trained


def test_a_run_without_a_record_says_so_and_refuses_a_split_dealt_anew(first, tmp_path):
    data = write_noise(tmp_path / "data", range(50))
    run = shutil.copytree(first / "run", tmp_path / "run")
    assert train(data, run, "--train.steps=3", "--accept_changes").status == 0
    (run / "examples.npz").unlink()
    assert "No record:" in ok("evaluate", f"--workdir={run}", "--devices=1").err
    write_noise(data, [77])
    assert "has no record" in refused("evaluate", f"--workdir={run}", "--devices=1")
    (run / "examples.npz").write_bytes(b"junk")
    assert "examples.npz is damaged" in refused("evaluate", f"--workdir={run}", "--devices=1")
    assert "No record:" in ok("evaluate", f"--workdir={ROOT}/tests/fixtures/format_1_export", "--devices=1").err


def test_folds_and_sweeps_refuse_trials_of_other_data(tmp_path):
    data = write_noise(tmp_path / "data", range(50))
    assert train(data, tmp_path / "folds/fold_0", "--data.fold=0").status == 0
    assert train(data, tmp_path / "sweep/vit_folder,seed=0").status == 0
    (tmp_path / "sweep.yaml").write_text("method: grid\nparameters:\n  seed:\n    values: [0]\n")
    sweep = ["sweep", f"--sweep={tmp_path}/sweep.yaml", *flags(data), f"--workdir={tmp_path}/sweep"]
    assert "finished already" in ok(*sweep).err
    (data / "a/n0.png").rename(data / "b/n0.png")
    assert "The data has changed" in refused(*sweep)
    assert "The data has changed" in refused("folds", *flags(data), f"--workdir={tmp_path}/folds")


def test_names_identify_examples_only_within_their_dataset():
    def ids(train, valid):
        splits = kireji.Splits(*(kireji.Computed(None, names) for names in (train, valid)))
        identify(splits)
        return set(ids_of(splits.train)), set(ids_of(splits.valid))

    assert ids(["a", "b"], ["c"])[1] <= ids(["b", "c"], ["a"])[0]
    assert not ids(["a", "b"], ["c"])[1] & ids(["c", "d"], ["a"])[0]
    assert not set.intersection(*ids(range(5), range(3)))


def test_a_record_of_a_million_examples_takes_eight_bytes_each():
    ids = np.unique(np.random.default_rng(0).integers(0, 2**64, 1_281_167, np.uint64))
    content = Seen(ids).to_bytes()
    assert len(content) < 8 * len(ids) and (Seen.from_bytes(content).trained == ids).all()
