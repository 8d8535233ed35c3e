from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedprompt.client.data.dataset import Sample
from fedprompt.client.data.splitting import split_samples
from fedprompt.common.settings.data import DataSettings


def parts(sizes, seed=0):
    samples = [
        Sample(None, f"{c}/{i}", str(c)) for c, size in enumerate(sizes) for i in range(size)
    ]
    return {sample.name: sample.part for sample in split_samples(samples, DataSettings(), seed)}


def test_the_shares_are_kept():
    counts = Counter(parts([2000, 2000]).values())
    expected = {"train": 2800, "validation": 400, "test": 800}
    assert counts == pytest.approx(expected, rel=0.1)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=5), st.integers(0, 999))
def test_a_class_is_in_every_part_that_it_has_images_for(sizes, seed):
    assigned = parts(sizes, seed)
    for label, size in enumerate(sizes):
        held = {assigned[f"{label}/{index}"] for index in range(size)}
        assert "train" in held
        assert len(held) == min(3, size)


@given(st.integers(0, 999), st.integers(1, 200))
def test_images_stay_put_when_others_are_added(seed, added):
    assert parts([150, 150], seed).items() <= parts([150 + added, 150, added], seed).items()


def grouped(images, seed):
    samples = [Sample(None, str(n), *image) for n, image in enumerate(images)]
    return split_samples(samples, DataSettings(), seed)


@given(
    st.lists(
        st.tuples(st.sampled_from("ab"), st.sampled_from([None, "test"]), st.sampled_from("pqrstu"))
    ),
    st.integers(0, 999),
)
def test_a_group_stays_on_one_side_and_given_parts_are_kept(images, seed):
    samples = grouped(images, seed)
    assert len({(s.group, s.part) for s in samples}) == len({s.group for s in samples})
    assert all(part in (None, s.part) for s, (_, part, _) in zip(samples, images, strict=True))


@given(st.integers(0, 999), st.lists(st.integers(0, 400), max_size=40))
def test_groups_stay_put_when_images_are_added(seed, added):
    before, more = ([("ab"[g % 2], None, str(g)) for g in groups] for groups in (range(300), added))
    assert grouped(before + more, seed)[:300] == grouped(before, seed)
