import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedprompt.common.files.user_files import escape_csv_cell
from fedprompt.common.tasks.scores import TIERS, Confusion, tiers
from fedprompt.common.tasks.single_label import SingleLabel

PAIRS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), max_size=20)


def counted(pairs):
    return Confusion.of([true for true, _ in pairs], [guess for _, guess in pairs])


def test_scores_by_hand():
    counts = [(0, 0, 6), (0, 1, 2), (1, 1, 1), (1, 2, 1)]
    scores = SingleLabel("abc").scores(Confusion(counts), [98, 1, 1])
    assert (scores["accuracy"], scores["balanced_accuracy"]) == (0.7, 0.625)
    assert scores["macro_f1"] == pytest.approx((12 / 14 + 2 / 5) / 2)
    assert (scores["head"], scores["mid"], scores["tail"]) == (0.75, None, 0.5)
    assert scores["per_class"]["b"] == {"images": 2, "recall": 0.5, "f1": 0.4}


def test_no_images_give_no_score():
    assert SingleLabel("ab").scores(Confusion([]))["accuracy"] is None


def test_tiers():
    assert tiers([5, 50, 12, 25, 8]) == ["tail", "head", "mid", "head", "mid"]
    assert tiers([99, 1]) == ["head", "tail"]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([114, 117], "head head"),
        ([80] * 10, "head " * 10),
        ([48, 64, 56, 51, 60], "head " * 5),
        ([100, 100, 100, 100, 10], "head head head head tail"),
        ([1000, 117, 114], "head tail tail"),
        ([500, 500, 117, 114, 80], "head head mid mid tail"),
        ([0, 0], "head head"),
    ],
)
def test_classes_that_are_about_equally_common_share_a_tier(counts, expected):
    assert tiers(counts) == expected.split()


@pytest.mark.parametrize(("classes", "sizes"), [(10, [2, 3, 5]), (100, [29, 31, 40])])
def test_tiers_are_those_of_capts_authors_on_long_tailed_cifar(classes, sizes):
    counts = [int(50000 / classes * 100 ** (-rank / (classes - 1))) for rank in range(classes)]
    assert [tiers(counts).count(tier) for tier in TIERS] == sizes


@given(PAIRS, PAIRS)
def test_pooling_sites_equals_scoring_their_images_together(first, second):
    assert Confusion.total([counted(first), counted(second)]) == counted(first + second)


def test_a_spreadsheet_runs_no_cell_as_a_formula():
    cells = ["=1+1", " @x", "-2+3", "\tx", "-1", "nevus"]
    assert list(map(escape_csv_cell, cells)) == ["'=1+1", "' @x", "'-2+3", "'\tx", "-1", "nevus"]
