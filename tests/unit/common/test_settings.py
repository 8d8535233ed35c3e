import json
import re
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedprompt.common.errors import InputError
from fedprompt.common.methods import registry
from fedprompt.common.migrations import REMOVED_SETTINGS
from fedprompt.common.settings.loading import (
    amend,
    fields,
    given_values,
    parse_assignment,
    resolve,
)
from fedprompt.common.settings.rules import drop_unused
from fedprompt.common.settings.study import Study
from fedprompt.server.report.page import study_file

STUDY = """name = "lésions"
method = "capt"
rounds = 20
classes = ["mélanome", "nevus"]
min_sites = 2
[backbone]
model = "vit-minilm"
[data]
path = "images"
"""


def read(tmp_path, content, **overrides):
    (tmp_path / "study.toml").write_bytes(content)
    return resolve(given_values(tmp_path / "study.toml", overrides))


def test_flags_override_the_file_and_the_file_overrides_the_defaults(tmp_path):
    study = read(tmp_path, STUDY.encode(), method="fedmgp")
    assert (study.method, study.rounds, study.backbone.prompt_mode) == ("fedmgp", 20, "read-only")
    assert study.data.path == str(tmp_path / "images")


def test_every_method_starts_from_cached_prompts():
    modes = {m: resolve({"method": m}).backbone.prompt_mode for m in registry.installed()}
    assert (modes.pop("fedmap"), modes.pop("vpt")) == ("pooled", "pooled")
    assert set(modes.values()) == {"read-only"}


@pytest.mark.parametrize(
    "content",
    [
        STUDY.encode("utf-8-sig"),
        STUDY.encode("utf-16"),
        STUDY.encode("utf-16-le"),
        STUDY.encode("cp1252"),
        STUDY.replace("lé", "le\u0301").encode(),
        STUDY.replace("\n", "\r\n").encode(),
        STUDY.replace("capt", " CAPT").replace("rounds", "Rounds").replace("20", '"20"').encode(),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == read(tmp_path, STUDY.encode())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("round = 3", "Unknown setting 'round'. Did you mean 'rounds'"),
        ("learning_rate = 3", "Did you mean 'training.learning_rate'"),
        ("[backbone]\nrounds = 3", "Did you mean 'rounds'"),
        ("[trainng]\nepochs = 3", "Did you mean 'training'"),
        ("[training]\nepoch = 3", "Did you mean 'epochs'"),
        ("[training]\nlr = 3", "'training.lr'. See docs/reference/settings.md"),
        ('backbone = "tiny"', "such as 'backbone.model'"),
        ('method = "fedmpg"', "Unknown method 'fedmpg'. Did you mean 'fedmgp'"),
        ("rounds = 0", "rounds = 0: it should be greater than 0"),
        ("rounds = true", "rounds = True"),
        ("rounds = 2\nRounds = 3", "given twice"),
        ("training.learning_rate = nan", "finite"),
        ('classes = ["a"]', "at least two classes"),
        ('classes = ["Basal cell", "basal_cell"]', "'basal_cell' is given twice"),
        ('classes = "a, b"', "should be a list"),
        ('name = "../up"', "letters, digits"),
        ("fedmgp.groups = 1", "shared_groups .2. exceeds groups"),
        ('fedmgp.groups = "many"', "or 'auto'"),
        ("fedmap.visual_tokens = 100000", "256"),
        ("data.window = 40", "a centre and a width"),
        ('data.aliases = ["mel"]', "give each label a class"),
        ('[data.aliases]\nmel = "a"\nMEL = "b"', "a label is given twice"),
        ("format = 2", "Upgrade"),
        ("name = \u201cx\u201d", "curly quotes"),
        ('data.path = "C:\\temp\\new"', "forward slashes"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text.encode())


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("fedmap.codebook", '"skin-lesions"'),
        ("partition.policy", '"strict"'),
        ("partition.shots", 4),
        ("partition.novel_classes", '"half"'),
        ("robust.max_norm", 2),
    ],
)
def test_none_in_a_file_clears_a_setting(tmp_path, key, value):
    file = tmp_path / "study.toml"
    file.write_text(f'{key} = {value}\n[only.capt]\n{key} = "None"\n')
    cleared = resolve({"method": "capt", key: fields()[key].default})
    assert resolve(given_values(file, {"method": "capt"})) == cleared
    assert resolve(given_values(file, {})) != resolve({})


def test_none_in_a_file_still_names_what_is_called_so(tmp_path):
    (tmp_path / "none").touch()
    file = tmp_path / "study.toml"
    file.write_text('fedmap.codebook = "none"\ndata.sheet = "none"\npartition.shots = "none"\n')
    study = resolve(given_values(file, {}))
    assert (study.fedmap.codebook, study.data.sheet) == (str(tmp_path / "none"), "none")
    assert study.partition.shots is None


def test_assignments_take_bare_words_and_toml():
    texts = [
        "name=007",
        "fedmgp.paired=true",
        'classes=["a, b", "c"]',
        "training.learning-rate=1e-3",
    ]
    texts += ["format=1", "fedmgp.diversity=none", "partition.shots=none", "capt.period=3"]
    study = resolve(dict(map(parse_assignment, texts)))
    assert (study.name, study.fedmgp.paired, study.classes) == ("007", True, ("a, b", "c"))
    assert (study.training.learning_rate, study.capt.period) == (0.001, 3)
    assert (study.fedmgp.diversity, study.partition.shots) == ("none", None)
    study = resolve(
        dict(map(parse_assignment, ["method=Zero-Shot", "partition.novel_classes=none"]))
    )
    assert (study.method, study.partition.novel_classes) == ("zeroshot", ())


@given(
    st.sampled_from(sorted(fields())),
    st.text(max_size=12) | st.sampled_from(["[1]", "[{a=1}]", "2"]),
)
def test_any_assignment_gives_a_study_that_can_be_stored_or_a_message(key, text):
    with suppress(InputError):
        study = resolve(given_values(None, dict([parse_assignment(f"{key}={text}")])))
        assert amend(study, {}) == study.model_validate_json(study.model_dump_json()) == study


def test_aliases_are_a_table_or_pairs(tmp_path):
    in_file = read(tmp_path, '[data.aliases]\r\nnv = "nævus"\r\n1 = "b"'.encode("cp1252"))
    assert in_file.data.aliases == (("1", "b"), ("nv", "nævus"))
    for text in ("nv=nævus, 1=b", '{nv = "nævus", 1 = "b"}'):
        assert resolve(dict([parse_assignment(f"data.aliases={text}")])) == in_file


def test_a_table_under_only_is_for_that_method(tmp_path):
    text = b"""rounds = 4
        [only.CAPT]
        rounds = 9
        training.epochs = 2
        [only.capt-slow]
        rounds = 20"""
    assert read(tmp_path, text).rounds == 4
    path = next(tmp_path.iterdir())
    capt = resolve(given_values(path, {"method": "capt"}))
    assert (capt.rounds, capt.training.epochs) == (9, 2)
    assert resolve(given_values(path, {"method": "capt", "rounds": 1})).rounds == 1
    assert given_values(path, {}, method="capt")["rounds"] == 9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("only = 3", "takes a table for a method"),
        ("[only]\nrounds = 3", "takes a table for a method"),
        ("[only.cpat]", "Did you mean 'capt'"),
        ("[only.capt]\nround = 3", "Did you mean 'rounds'"),
        ("[only.capt]\n[only.CAPT]", "given twice"),
        ('[only.capt]\nmethod = "vpt"', "cannot set the method"),
        ('[only."capt-../up"]', "Bad name"),
    ],
)
def test_a_mistake_under_only_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text.encode())


def test_no_method_can_hide_an_attribute_of_the_study():
    attributes = {*Study.model_fields, *dir(Study)}
    assert set(filter(re.compile(registry.NAME).fullmatch, attributes)) <= registry.RESERVED_NAMES


UNUSED = [
    ("oneshot", "rounds", 5),
    ("oneshot", "robust.average", "median"),
    ("oneshot", "site_fraction", 0.5),
    ("oneshot", "anchors", "measured"),
    ("oneshot", "privacy.clip_norm", 5),
    ("zeroshot", "training.epochs", 2),
    ("probe", "secure_aggregation", True),
    ("local", "training.server_momentum", 0.5),
    ("local", "robust.max_norm", 2),
    ("capt", "training.visual_rate_factor", 0.1),
]


@pytest.mark.parametrize(("method", "key", "value"), UNUSED)
def test_a_setting_that_the_method_cannot_honour_is_refused(method, key, value):
    with pytest.raises(InputError, match=f"{method} cannot use {key} = .* Leave it out"):
        resolve({"method": method, key: value})
    assert resolve(drop_unused({"method": method, key: value})) == resolve({"method": method})


def test_a_setting_may_ask_for_what_the_method_does_anyway():
    same = {"rounds": "1", "robust.average": "Mean", "anchors": "text"}
    assert resolve({"method": "oneshot"} | same) == resolve({"method": "oneshot"})


def test_local_inherits_from_hybrid_what_it_can_honour(tmp_path):
    text = b"[only.hybrid]\nrounds = 3\ntraining.server_momentum = 0.5"
    study = read(tmp_path, text, method="local")
    assert (study.rounds, study.training.server_momentum) == (3, 0)


@pytest.mark.parametrize(("key", "default"), REMOVED_SETTINGS.items())
def test_a_removed_setting_is_taken_only_at_its_former_default(tmp_path, key, default):
    assert key not in fields()
    text = json.dumps(default)
    assert read(tmp_path, f"{key} = {text}".encode()) == resolve({})
    assert given_values(None, dict([parse_assignment(f"{key}={default}")])) == {}
    with pytest.raises(InputError, match=f"{key} has been removed"):
        read(tmp_path, f"{key} = 0.5".encode())


def test_a_reports_study_file_leaves_out_what_an_older_run_passed_over(tmp_path):
    fresh = resolve({"method": "oneshot"})
    stored = amend(fresh, {"training.epochs": 3, "robust.average": "median"})
    repeated = read(tmp_path, study_file(stored).encode())
    assert (repeated.training, repeated.robust) == (fresh.training, fresh.robust)
