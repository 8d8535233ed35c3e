import math
import re
from typing import Annotated, Literal, get_args, get_origin

import numpy as np
import pytest
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from fedprompt import api
from fedprompt.client.app import LOG_NAME
from fedprompt.common.errors import InputError
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.settings.loading import amend, fields, require_within_limits, resolve
from fedprompt.common.settings.section import STORED
from fedprompt.common.settings.study import Study
from learning import samples_of
from sites import Visit
from studies import study


def leaves(kind, rules=()):
    """Each number, text and list of any length within a type, with its upper bound or None."""
    origin, parts = get_origin(kind), get_args(kind)
    if isinstance(kind, FieldInfo):
        yield from leaves(kind.annotation, kind.metadata)
    elif origin is Annotated:
        nested = (getattr(rule, "metadata", [rule]) for rule in parts[1:])
        yield from leaves(parts[0], [*rules, *(rule for each in nested for rule in each)])
    elif isinstance(kind, type) and issubclass(kind, BaseModel):
        yield from (leaf for field in kind.model_fields.values() for leaf in leaves(field))
    elif origin is not Literal and kind not in (bool, type(None), ...):
        if not parts or ... in parts or origin in (list, dict, set):
            names = ("le", "lt", "max_length", "limit")
            bounds = [getattr(rule, n) for rule in rules for n in names if hasattr(rule, n)]
            yield origin or kind, min(bounds, default=None)
        yield from (leaf for part in parts for leaf in leaves(part))


def test_every_number_text_and_list_of_a_study_is_bounded():
    class Careless(BaseModel):
        pairs: tuple[tuple[str, int | None], ...]

    assert list(leaves(Careless)) == [(tuple, None), (str, None), (int, None)]
    assert [
        key for key, field in fields().items() for _, most in leaves(field) if most is None
    ] == []


NUMBERS = [
    (key, bound)
    for key, field in fields().items()
    for kind, bound in leaves(field)
    if kind in (int, float) and key not in ("format", "data.window")
]


@pytest.mark.parametrize(("key", "bound"), NUMBERS)
def test_a_number_beyond_its_limit_is_refused_by_name(key, bound):
    with pytest.raises(InputError, match=rf"{key} = .*it should be (at most|less than)") as refusal:
        resolve({key: 2 * bound})
    stated = re.search(r"(?:most|than|equal to) (\d[\d,.e+]*?)(?:\.$|, or)", str(refusal.value))
    assert float(stated[1].replace(",", "")) == float(bound)
    for value in (math.inf, -math.inf, math.nan, "inf"):
        with pytest.raises(InputError, match=key):
            resolve({key: value})


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("classes", [f"c{n}" for n in range(100_001)], "at most 100,000 entries"),
        ("classes", ["a", "b" * 10_001], "at most 10,000 characters"),
        ("data.aliases", {f"c{n}": "a" for n in range(100_001)}, "at most 100,000 entries"),
        ("wording.names", {"a": "b" * 10_001}, "at most 10,000 characters"),
        ("wording.sentence", "{}" + "b" * 10_000, "at most 10,000 characters"),
        ("data.window", [-1e39, 2], r"at least -1e\+38"),
        ("data.window", [0, math.inf], "finite"),
    ],
    ids=range(7),
)
def test_so_is_a_long_list_or_text_in_a_short_message(key, value, words):
    with pytest.raises(InputError, match=f"{key} = .*{words}") as refusal:
        resolve({key: value})
    assert len(str(refusal.value)) < 400


def test_large_seeds_and_caps_that_mean_all_are_accepted():
    caps = ("partition.max_train_images", "validation_sites", "training.batch_size", "capt.period")
    chosen = resolve({"seed": 2**256, "partition.alpha": 1e30} | dict.fromkeys(caps, 2**64))
    assert Study.model_validate_json(chosen.model_dump_json()) == chosen


def with_epochs(epochs):
    values = study("promptfl").model_dump()
    values["training"]["epochs"] = epochs
    return Study.model_validate(values, context=STORED)


def test_a_site_refuses_a_study_beyond_a_limit(tiny, pictures, tmp_path):
    samples = samples_of(pictures, every=10)
    assert Visit(tiny, tmp_path, samples, with_epochs(10_000)).hello()[0].site == "north"
    visit = Visit(tiny, tmp_path, samples, with_epochs(10_001))
    assert visit.hello() == visit.train() == visit.evaluate() == "bad-request"
    log = (tmp_path / LOG_NAME).read_text()
    assert "study.training.epochs" in log and "at most 10,000" in log


def test_a_stored_model_beyond_a_limit_predicts_and_exports(tiny, pictures, tmp_path):
    stored = with_epochs(10_001)
    ModelFile(Visit(tiny, tmp_path, [], stored).prompts(), stored, None, 1).write(tmp_path / "old")
    model = api.load_model(api.load_model(tmp_path / "old").export(tmp_path / "again"))
    assert model.study.training.epochs == 10_001
    assert np.isfinite(list(next(model.predict(pictures / "test")).logits.values())).all()
    with pytest.raises(InputError, match=r"training\.epochs = 10001: .* at most 10,000"):
        require_within_limits(model.study)


def test_a_study_cannot_be_amended_beyond_a_limit():
    with pytest.raises(InputError, match=r"rounds = .* at most 1,000,000"):
        amend(study("promptfl"), {"rounds": 10**7})
