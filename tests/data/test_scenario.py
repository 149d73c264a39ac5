from dataclasses import replace

import numpy as np
import pytest
from data.samples import dataset_of, split_of
from hypothesis import given, strategies as st

from drod._utils.errors import DrodError
from drod.data import Dataset, Split, make_scenario
from drod.settings import load_settings


def stream_of(dataset, known=(), seed=0, fleet=None, **data):
    settings = load_settings("paper", {"seed": seed, "data": {"tasks": 1, **data}, "fleet": fleet or {}})
    return make_scenario(dataset, settings, known)


def one_tier(clients):
    return {"budgets": [1], "clients": [clients]}


def dealt(stream):
    return sorted(np.concatenate([shard for task in stream.shards for shard in task]).tolist())


def histograms(stream):
    return np.array([np.bincount(stream.labels[s], minlength=len(stream.classes)) for s in stream.shards[0]])


def test_a_given_order_becomes_the_heads_order():
    stream = stream_of(dataset_of([1, 2, 3]), class_order=["c", "a", "b"], tasks=[2, 1])
    assert stream.classes == ("c", "a", "b")
    assert stream.tasks == ((0, 1), (2,))
    assert stream.labels.tolist() == [1, 2, 2, 0, 0, 0]
    assert stream.scored_labels.tolist() == [1, 1, 2, 2, 0, 0]
    assert [indices.tolist() for indices in stream.scored_by_task] == [[0, 1, 4, 5], [2, 3]]


def test_an_order_may_give_label_numbers():
    assert stream_of(dataset_of([1, 1, 1]), class_order=[2, 0, 1]).classes == ("c", "a", "b")


def test_numbers_are_names_where_classes_are_numbered():
    dataset = replace(dataset_of([1, 1, 1]), classes=("1", "2", "3"))
    assert stream_of(dataset, class_order=[3, 1, 2]).classes == ("3", "1", "2")
    with pytest.raises(DrodError, match="names 0, which is not a class"):
        stream_of(dataset, class_order=[2, 0, 1])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"class_order": ["a", "b", "zebra"]}, "names zebra, which is not a class"),
        ({"class_order": ["a", "b"]}, "leaves out c"),
        ({"class_order": ["a", "b", "c", "a"]}, "repeats a"),
        ({"tasks": 4}, "data.tasks is 4, but the data has only 3 classes"),
        ({"tasks": [1, 1]}, "adds up to 2 classes, but the data has 3"),
        ({"partition": "natural"}, "names no clients"),
        ({"validation": 0.5}, "No class has a training image to spare"),
    ],
)
def test_settings_that_do_not_suit_the_data_are_refused(data, message):
    with pytest.raises(DrodError, match=message):
        stream_of(dataset_of([1, 1, 1]), **data)


@pytest.mark.parametrize(("tasks", "sizes"), [(3, [4, 3, 3]), (4, [3, 3, 2, 2]), ([5, 3, 2], [5, 3, 2])])
def test_uneven_tasks_lose_no_class(tasks, sizes):
    stream = stream_of(dataset_of([2] * 10), tasks=tasks)
    assert [len(task) for task in stream.tasks] == sizes
    assert [label for task in stream.tasks for label in task] == list(range(10))


def test_iid_shares_are_even_in_every_class():
    counts = histograms(stream_of(dataset_of([950, 40, 10])))
    assert (np.sort(counts, axis=1) == [1, 4, 95]).all()


def test_a_starved_dirichlet_split_assigns_each_example_once_and_reports_empty_clients():
    stream = stream_of(dataset_of([20] * 10), fleet=one_tier(100), partition="dirichlet", alpha=0.01)
    assert dealt(stream) == list(range(200))
    empty = sum(len(shard) == 0 for shard in stream.shards[0])
    assert empty > 30
    assert stream.warnings[0].startswith(f"{empty} of 100 clients get no new images")


def test_alpha_sets_the_skew():
    def largest_shares(alpha):
        return histograms(stream_of(dataset_of([500] * 10), partition="dirichlet", alpha=alpha)).max(0) / 500

    assert largest_shares(0.1).mean() > 0.5
    assert largest_shares(100).max() < 0.14


@given(
    sizes=st.lists(st.integers(1, 30), min_size=2, max_size=6),
    clients=st.integers(1, 40),
    partition=st.sampled_from(["iid", "dirichlet"]),
    alpha=st.sampled_from([1e-300, 1e-3, 1, 1e30]),
)
def test_every_image_goes_to_one_client_in_the_task_of_its_class(sizes, clients, partition, alpha):
    stream = stream_of(dataset_of(sizes), fleet=one_tier(clients), tasks=2, partition=partition, alpha=alpha)
    assert dealt(stream) == list(range(sum(sizes)))
    for classes, shards in zip(stream.tasks, stream.shards, strict=True):
        assert len(shards) == clients
        assert set(stream.labels[np.concatenate(shards)]) == set(classes)


@pytest.mark.parametrize("partition", ["iid", "dirichlet"])
def test_the_seed_decides_and_the_order_of_listing_does_not(partition):
    dataset = dataset_of([12] * 6)
    order = np.random.default_rng(0).permutation(72)
    train, test = dataset.train, dataset.test
    relisted = Dataset(
        Split(train.images, 5 - train.labels[order], train.keys[order]),
        replace(test, labels=5 - test.labels),
        dataset.classes[::-1],
        dataset.fingerprint,
    )
    options = {"tasks": 2, "partition": partition, "validation": 0.2}
    first, second = stream_of(dataset, **options), stream_of(relisted, **options)
    assert first.classes == second.classes
    assert [s.tolist() for s in first.shards[1]] == [order[s].tolist() for s in second.shards[1]]
    other = stream_of(dataset, seed=1, **options)
    assert other.classes != first.classes
    assert other.fingerprint == dataset.fingerprint


def test_validation_images_are_scored_and_never_dealt():
    dataset = dataset_of([100, 100, 2])
    dataset.train.images[:, 0, 0, 0] = np.arange(202)
    stream = stream_of(dataset, validation=0.1)
    scored = stream.scored_images[:, 0, 0, 0].tolist()
    assert stream.scored_on == "validation"
    assert stream.images is dataset.train.images
    assert sorted(scored + dealt(stream)) == list(range(202))
    assert stream.scored_labels.tolist() == stream.labels[scored].tolist()
    assert set(stream.scored_labels) == {0, 1, 2}
    assert stream_of(dataset, seed=1, validation=0.1).scored_images[:, 0, 0, 0].tolist() == scored


def test_known_classes_keep_their_places():
    stream = stream_of(dataset_of([1, 1, 1]), known=("z", "b"), class_order=["b", "z"])
    assert stream.classes[:2] == ("z", "b")
    assert set(stream.classes[2:]) == {"a", "c"}
    assert stream.tasks == ((1, 2, 3),)
    assert [stream.classes[label] for label in stream.labels] == ["a", "b", "c"]


def test_a_month_may_bring_no_new_class():
    stream = stream_of(dataset_of([3, 3]), known=("b", "z", "a"))
    assert (stream.classes, stream.tasks) == (("b", "z", "a"), ((0, 2),))


def test_natural_clients_get_ids_by_tier_and_then_name():
    train = split_of([0, 0, 1, 1], clients=[0, 1, 0, 0])
    dataset = Dataset(train, split_of([0, 1]), ("a", "b"), "", clients=("ann", "bo"))
    stream = stream_of(dataset, partition="natural", fleet={"roster": {"ann": 2, "bo": 0, "cy": 1}})
    assert [shard.tolist() for shard in stream.shards[0]] == [[1], [], [0, 2, 3]]
    assert stream.warnings[0].endswith(": cy.")
    with pytest.raises(DrodError, match="no tier for these clients of the data: bo"):
        stream_of(dataset, partition="natural", fleet={"roster": {"ann": 0}})
    assert not any("data.partition" in warning for warning in stream.warnings)
    assert any("data.partition=natural" in warning for warning in stream_of(dataset).warnings)


def test_the_datas_own_tasks_may_share_classes():
    train = split_of([2, 1, 1, 0], tasks=[0, 0, 1, 1])
    test = split_of([1, 1, 1, 0, 2], tasks=[0, 1, -1, 0, -1])
    dataset = Dataset(train, test, ("a", "b", "c"), "", tasks=("may", "june"))
    stream = stream_of(dataset, fleet=one_tier(1), class_order=["a", "b", "c"])
    assert stream.classes == ("b", "c", "a")
    assert stream.tasks == ((0, 1), (0, 2))
    assert [sorted(task[0]) for task in stream.shards] == [[0, 1], [2, 3]]
    assert [indices.tolist() for indices in stream.scored_by_task] == [[0, 2, 4], [1, 2, 3]]
    assert stream.warnings == ("The data names its own 2 tasks, which take the place of data.tasks.",)


def test_classes_without_test_images_are_named():
    dataset = replace(dataset_of([10, 10]), test=split_of([0]))
    assert stream_of(dataset).warnings == ("These classes have no test images to score: b.",)
    with pytest.raises(DrodError, match="no test image of b"):
        stream_of(dataset, tasks=2)
