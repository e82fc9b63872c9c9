import numpy as np
import pytest

from kireji.data.dataset import Dataset
from kireji.data.examples import Computed, InMemory
from kireji.data.sampler import Host, Shuffled
from kireji.data.source import Splits
from kireji.data.splitting import deal, held_out

CASES = [
    (int(size), int(rows * hosts), int(hosts))
    for size, rows, hosts in np.random.default_rng(0).integers(1, (60, 9, 5), (40, 3))
]


def datasets(size, batch_size, hosts, **options):
    examples = InMemory({"inputs": np.arange(size)[:, None]})
    return [
        Dataset(Splits(examples, examples), batch_size, batch_size, 3, Host(i, hosts), **options) for i in range(hosts)
    ]


@pytest.mark.parametrize(("size", "batch_size", "hosts"), CASES)
def test_shares_are_disjoint_and_complete_and_evaluation_counts_each_once(size, batch_size, hosts):
    streams = [dataset.train() for dataset in datasets(size, batch_size, hosts)]
    steps = -(-2 * size // batch_size)
    seen = np.concatenate([next(stream)["inputs"][:, 0] for _ in range(steps) for stream in streams])
    epochs = seen[: 2 * size].reshape(2, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert size < 8 or (epochs[0] != epochs[1]).any()
    alone = datasets(size, batch_size, 1)[0].train()
    np.testing.assert_array_equal(seen, np.concatenate([next(alone)["inputs"][:, 0] for _ in range(steps)]))

    batches = [list(dataset.evaluation("valid")) for dataset in datasets(size, batch_size, hosts)]
    assert {len(host) for host in batches} == {-(-size // batch_size)}
    assert {len(batch["weights"]) for host in batches for batch in host} == {batch_size // hosts}
    assert sorted(i for host in batches for b in host for i in b["inputs"][b["weights"] > 0, 0]) == list(range(size))


def test_a_late_start_reads_nothing_earlier_and_draws_the_same_seeds():
    read = []

    def make(index, rng):
        read.append(index)
        return {"inputs": np.array([index, rng.integers(10**6)])}

    dataset = Dataset(Splits(Computed(make, range(50)), None), 4, 4)
    expected = [batch["inputs"] for _, batch in zip(range(31), dataset.train(), strict=False)][-1]
    read.clear()
    np.testing.assert_array_equal(next(dataset.train(30))["inputs"], expected)
    assert read == expected[:, 0].tolist()
    np.testing.assert_array_equal(Shuffled(50, 4, 0, Host(1, 2))[10**9].seeds, Shuffled(50, 4, 0)[10**9].seeds[2:])


def test_the_in_memory_loader_takes_any_pytree():
    examples = InMemory({"a": (np.arange(10), np.arange(20).reshape(10, 2)), "b": [np.arange(10.0)]})
    padded, dropped = examples.epoch(4), examples.epoch(4, seed=1, drop_remainder=True)
    assert (len(padded), len(dropped)) == (3, 2)
    assert examples.read(padded[2])["a"][1][:2].tolist() == [[16, 17], [18, 19]]
    assert padded[2].weights.tolist() == [1, 1, 0, 0]
    assert dropped[0].indices.tolist() == examples.epoch(4, seed=1)[0].indices.tolist() != [0, 1, 2, 3]
    with pytest.raises(ValueError, match="one number of examples"):
        InMemory([np.zeros(2), np.zeros(3)])


def test_a_limit_spreads_over_the_split_and_keys_name_the_rows():
    (batch,) = datasets(100, 4, 1, keys=True)[0].evaluation("eval_train", limit=1)
    assert batch["keys"] == ["0", "25", "50", "75"]


def test_balanced_sampling():
    examples = InMemory({"inputs": np.zeros((1000, 1)), "targets": (np.arange(1000) < 20).astype(int)})
    assert next(Dataset(Splits(examples, None), 1000, 1, balanced=True).train())["targets"].mean() == pytest.approx(
        0.5, abs=0.06
    )


def test_a_carve_is_pinned_stratified_and_ignores_order():
    names, strata = [f"cat_{i}" for i in range(50)], [0] * 40 + [1] * 10
    mask = held_out(names, 0.1, strata)
    assert np.flatnonzero(mask).tolist() == [24, 26, 31, 39, 42]  # Changing this would move released runs' splits.
    assert (mask[:40].sum(), mask[40:].sum()) == (4, 1)
    np.testing.assert_array_equal(held_out(names[::-1], 0.1, strata[::-1])[::-1], mask)


def test_folds_partition_the_groups():
    groups = [f"patient_{i // 3}" for i in range(69)]
    folds = np.array([deal(groups, 5, [i // 3 % 2 for i in range(69)]) == fold for fold in range(5)])
    assert (folds.sum(0) == 1).all()
    assert (folds.reshape(5, 23, 3).std(-1) == 0).all()


def test_small_classes_fill_every_fold_and_a_group_counts_as_its_rarest_class():
    assert np.bincount(deal(list("abcdefghijkl"), 5, [0, 1, 2] * 4)).tolist() == [3, 3, 2, 2, 2]
    strata = np.array([int(i % 4 == 0 and i < 12) for i in range(32)])
    assert strata[deal([str(i // 4) for i in range(32)], 5, strata.tolist()) == 0].sum() == 1
