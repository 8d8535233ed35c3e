"""What a lead with only documented settings can get from real sites."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fedprompt import api
from fedprompt.client.gate.audit_log import AuditLog
from fedprompt.client.gate.policy import Policy, read_policy
from fedprompt.client.gate.repair import Records
from fedprompt.client.learners.baselines import VPTLearner
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.methods import registry
from fedprompt.common.observer import Observer
from fedprompt.common.settings.rules import drop_unused
from hospitals import Hospital, Study, write_patients
from pictures import CLASSES, COLOURS, picture
from studies import METHODS

MASKED = {"secure_aggregation": True}
EVEN = dict.fromkeys(CLASSES, 12)
KEY = ec.derive_private_key(1, ec.SECP256R1())
HALF = {"test_share": 0.6}


def traits(number):
    return {"sex": "FM"[number % 2], "age": 20 + number % 60, "surname": f"Name{number - 5000}"}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    return {
        name: write_patients(
            root / name, dict.fromkeys(CLASSES, 20), seed, lambda n, c=name: traits(n) | {"ward": c}
        )
        for seed, name in enumerate("ABCD")
    }


@pytest.fixture
def hospitals(tables, tmp_path):
    def make(names="A", **rules):
        return [Hospital(name, tables[name], tmp_path / name, **rules) for name in names]

    return make


def subgroups(run):
    found = run.folder.evidence()["pooled"]["subgroups"]
    return {name: (each["images"], each["withheld_by"]) for name, each in found.items()}


def declined(study, rule):
    with pytest.raises(api.RunError, match=f"declined:{rule}"):
        study.run()


@pytest.mark.parametrize("rules", [{}, {"min_count": 1}])
def test_no_subgroup_but_the_site_s_own_is_answered_for(hospitals, tmp_path, rules):
    asked = ["patient_id<5040", "patient_id<5041", "surname=Name7|Nobody", "age<41", "sex"]
    site = hospitals(own=HALF, **rules)
    found = subgroups(Study(tmp_path / "run", site, "vpt", {"evidence.subgroups": asked}).run())
    assert min(found.pop("sex: female")[0], found.pop("sex: male")[0]) >= 10
    assert set(found.values()) <= {(0, 1)}


def test_a_policy_names_further_columns_and_the_approval_shows_them(hospitals, tmp_path):
    (site,) = hospitals(own=HALF, subgroups=["ward=A|B"], approval=True)
    study = Study(tmp_path / "run", [site], "vpt", {"evidence.subgroups": ["Ward=a", "sex"]})
    declined(study, "awaiting_approval")
    (proposal,) = api.proposals(site.state)
    assert "by ward, and by no other column" in " ".join(proposal.description["What would leave"])
    api.approve(site.state, proposal.code)
    found = subgroups(study.run())
    assert found["Ward: a"] == (study.folder.summary()["images"], 0)
    assert "sex: male" not in found


def test_asking_for_one_age_group_at_a_time_does_not_isolate_the_rest(tmp_path):
    def ages(number):
        return {"age": 90 if number == 5000 else 20 + 25 * (number % 2), "split": part(number)}

    def part(number):
        return "test" if number % 20 < 10 else "train"

    table = write_patients(tmp_path / "data", dict.fromkeys(CLASSES, 20), 0, ages)
    site = [Hospital("A", table, tmp_path / "A", min_count=1)]
    runs = [
        Study(tmp_path / f"run{n}", site, "vpt", {"evidence.subgroups": [text]}).run()
        for n, text in enumerate(["age<40", "age<40<60<200"])
    ]
    told = subgroups(runs[0])["age: under 40"][0] + subgroups(runs[1])["age: 40 to under 60"][0]
    assert runs[0].folder.summary()["images"] - told >= 10


@pytest.mark.parametrize("rules", [{}, {"subgroups": ["ward=A|B|C", "sex"]}])
def test_no_subgroup_gives_one_site_s_scores_in_a_masked_study(hospitals, tmp_path, rules):
    asked = MASKED | {"evidence.subgroups": ["ward=C", "sex"]}
    found = subgroups(
        Study(tmp_path / "run", hospitals("ABC", own=HALF, **rules), "vpt", asked).run()
    )
    assert found.get("ward: C", (0,))[0] == 0
    assert found["sex: male"][0] > 30


@pytest.mark.parametrize("rule", ['["age", "age<50"]', '["scanner"]', '"sex"'])
def test_a_policy_s_subgroups_need_their_groups_and_each_column_once(tmp_path, rule):
    (tmp_path / "policy.toml").write_text(f"subgroups = {rule}")
    with pytest.raises(api.InputError, match=r"Bad policy .* subgroups"):
        read_policy(tmp_path / "policy.toml")


@pytest.mark.parametrize("more", [{}, {"privacy.epsilon": 1000}])
def test_class_weights_are_sums_of_features(hospitals, tmp_path, more):
    declined(Study(tmp_path / "run", hospitals(), "hybrid", more), "feature_sums")


def test_class_weights_with_enough_noise_are_not(hospitals, tmp_path):
    run = Study(tmp_path / "run", hospitals(), "hybrid", {"privacy.epsilon": 8}).run()
    assert run.folder.summary()["epsilon"] <= 8


def test_but_not_with_a_large_delta_or_again_and_again(hospitals, tmp_path):
    site, private = hospitals(), {"privacy.epsilon": 10}
    declined(
        Study(tmp_path / "loose", site, "hybrid", private | {"privacy.delta": 0.01}), "feature"
    )
    for name in ("first", "second"):
        Study(tmp_path / name, site, "hybrid", private).run()
    declined(Study(tmp_path / "third", site, "hybrid", private), "feature_sums")


def test_no_last_batch_is_of_one_image(hospitals, tmp_path):
    def trained(name, size):
        training = {"optimizer": "sgd", "batch_size": size}
        run = Study(tmp_path / name, hospitals(), "vpt", {"training": training}).run()
        return ModelFile.read(run.folder.model_path).prompts, run.folder.summary()["train_images"]

    whole, images = trained("whole", 1000)
    np.testing.assert_allclose(
        trained("all but one", images - 1)[0]["visual"], whole["visual"], atol=1e-6
    )
    halves = [trained(name, images // 2)[0]["visual"] for name in ("halves", "other halves")]
    assert np.abs(halves[0] - halves[1]).max() > 1e-5, "the lead cannot know the order"


class WithAHead(VPTLearner):
    def first_prompts(self):
        return super().first_prompts() | {"head": self.text.flatten()}


def test_so_are_an_added_method_s_that_says_nothing_of_them(hospitals, tmp_path, monkeypatch):
    monkeypatch.setattr("pictures.WithAHead", WithAHead, raising=False)
    added = replace(registry.method("vpt"), learner="pictures:WithAHead")
    monkeypatch.setitem(registry._registered(), "vpt", added)
    declined(Study(tmp_path / "run", hospitals(), "vpt"), "feature_sums")


@pytest.mark.parametrize(
    "training", [{"batch_size": 1}, {"learning_rate": 0.1, "weight_decay": 10, "momentum": 0}]
)
def test_no_update_is_the_gradient_of_the_last_image(hospitals, tmp_path, training):
    study = Study(tmp_path / "run", hospitals(), "promptfl", {"training": training})
    declined(study, "min_summed_class")


SETTINGS = st.fixed_dictionaries(
    {"method": st.sampled_from([*METHODS, "oneshot"])},
    optional={
        "seed": st.integers(0, 99),
        "data.aliases": st.just({"red_wine": "blue"}),
        "anchors": st.just("measured"),
        "privacy.epsilon": st.sampled_from([11, 1000]),
        "data.test_share": st.sampled_from([0.05, 0.3]),
        "training.optimizer": st.just("sgd"),
        "training.batch_size": st.sampled_from([3, 1000]),
        "training.learning_rate": st.sampled_from([1e-6, 3]),
        "training.views": st.just(2),
        "backbone.prompt_mode": st.just("full"),
        "hybrid.visual_tokens": st.just(0),
        "hybrid.anchor_weight": st.just(0),
        "evidence.subgroups": st.lists(
            st.sampled_from(["patient_id<5003", "surname=Name7|Other", "secret=yes|no", "age<33"]),
            min_size=1,
            unique=True,
        ),
    },
)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """They differ in the one training image of a class, and in every column but sex and age."""
    found = []
    for number in range(2):

        def columns(n, number=number):
            part = "train" if n == 5036 or n % 3 else ("test", "validation")[n % 2]
            own = {"surname": f"Name{n % 9}", "secret": "yes"} if number else {"surname": "Other"}
            return {"split": part, "sex": "F", "age": 30 + n % 5} | own

        folder = tmp_path_factory.mktemp("twin") / "data"
        found.append(write_patients(folder, EVEN | {"red_wine": 1}, 0, columns))
    picture(COLOURS["blue"], np.random.default_rng(1)).save(folder / "5036.png")
    return found


@settings(max_examples=15)
@given(SETTINGS)
def test_no_setting_makes_a_reply_depend_on_a_lone_patient_or_an_unnamed_column(
    twins, tmp_path_factory, chosen
):
    chosen, root, sent = dict(chosen), tmp_path_factory.mktemp("twins"), []
    chosen = drop_unused(chosen)
    method = chosen.pop("method")
    for number, table in enumerate(twins):
        site = Hospital("A", table, root / f"state{number}", feature_sums="clear", min_subgroup=2)
        site.key = KEY
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                "fedprompt.client.privacy.randomness.urandom", np.random.default_rng(0).bytes
            )
            sent.append(Study(root / str(number) / "run", [site], method, chosen).run().replies())
    assert sent[0] == sent[1]
    assert len(sent[0]) > 4


def test_a_site_that_demands_masks_is_asked_once_its_peers_have_answered_in_the_clear(
    hospitals, tmp_path
):
    sites = [*hospitals("AB"), *hospitals("C", masking=True)]
    assert Study(tmp_path / "plain", sites, "vpt").run().folder.summary()["declined"] == {
        "C": "masking"
    }
    study = Study(tmp_path / "masked", sites, "vpt", MASKED)
    declined(study, "overlap: C")
    assert not any(reply.content["arrays"] for site, _, reply in study.grid.traffic if site == 2)
    (proposal,) = api.proposals(sites[2].state)
    assert "from A, B" in proposal.warnings[0]
    api.approve(sites[2].state, proposal.code)
    assert study.run().folder.summary()["missing"] == {}


def test_two_peers_that_are_still_hidden_are_cover_enough(hospitals, tmp_path):
    sites = [*hospitals("ABD"), *hospitals("C", masking=True)]
    Study(tmp_path / "plain", sites[:1], "vpt").run()
    assert Study(tmp_path / "masked", sites, "vpt", MASKED).run().folder.summary()["missing"] == {}
    declined(Study(tmp_path / "after", sites[1:2], "vpt"), "overlap")


def test_plain_prompts_do_not_lift_the_masks_of_sums_of_features(hospitals, tmp_path):
    sites = hospitals("ABC", feature_sums="masked")
    Study(tmp_path / "plain", sites, "vpt").run()
    assert Study(tmp_path / "sums", sites, "oneshot", MASKED).run().folder.summary()["images"]


def test_a_plain_study_that_only_the_audit_log_knows_counts_too(hospitals, tmp_path):
    sites = [*hospitals("AB"), *hospitals("C", masking=True)]
    Study(tmp_path / "plain", sites, "vpt").run()
    for site in sites[:2]:
        shutil.rmtree(site.state / "releases", ignore_errors=True)
        Records(site.state, Policy(), Observer()).repair()
    declined(Study(tmp_path / "masked", sites, "vpt", MASKED), "overlap: C")


def test_other_weights_for_the_classes_need_a_decision(hospitals, tmp_path):
    site = hospitals(feature_sums="clear")
    table = write_patients(tmp_path / "more", EVEN | {"blue": 90}, 9)
    other = Hospital("E", table, tmp_path / "E", feature_sums="clear")
    for name in ("first", "again"):
        assert Study(tmp_path / name, site, "oneshot").run().folder.summary()["declined"] == {}
    declined(Study(tmp_path / "other", [*site, other], "oneshot", {"min_sites": 2}), "overlap: A")


@pytest.mark.parametrize(
    ("method", "change"),
    [
        ("hybrid", {"backbone.prompt_mode": "full"}),
        ("oneshot", {"oneshot.views": 2}),
        ("oneshot", {"data.window": [40, 400]}),
        ("hybrid", {"training.batch_size": 17}),
    ],
)
def test_so_does_all_else_that_shapes_a_sum(hospitals, tmp_path, method, change):
    site = hospitals(feature_sums="clear")
    Study(tmp_path / "first", site, method).run()
    declined(Study(tmp_path / "second", site, method, change), "overlap")


def test_masks_do_not_shape_it(hospitals, tmp_path):
    sites = hospitals("ABC", feature_sums="clear")
    Study(tmp_path / "plain", sites, "hybrid").run()
    masked = Study(tmp_path / "masked", sites, "hybrid", MASKED).run()
    assert masked.folder.summary()["declined"] == {}


def test_a_renamed_copy_in_another_format_is_the_same_image(tmp_path):
    table = write_patients(tmp_path / "data", EVEN, 0)
    site = [Hospital("A", table, tmp_path / "A", feature_sums="clear")]
    Study(tmp_path / "first", site, "oneshot").run()
    for path in table.parent.glob("*.png"):
        Image.open(path).save(path.with_name(f"{path.stem}-copy.bmp"))
        path.unlink()
    table.write_text(table.read_text().replace(".png", "-copy.bmp"))
    Study(tmp_path / "same", site, "oneshot").run()
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:-6]))
    declined(Study(tmp_path / "other", site, "oneshot"), "overlap")


@pytest.mark.parametrize("lines", [0, 1, 2])
def test_a_cut_audit_log_fails_also_when_its_end_is_rebuilt(hospitals, tmp_path, lines):
    (site,) = hospitals()
    Study(tmp_path / "run", [site], "vpt").run()
    Records(site.state, Policy(), Observer()).repair()
    log = site.state / "audit.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:lines]))
    (site.state / "audit-end.json").unlink()
    if lines:  # As `approve` would.
        with pytest.raises(api.RunError, match="is missing"):
            AuditLog(site.state).record("local", None, None, {})
    for at_a_loss in (None, False, True):
        if at_a_loss is not None:
            Records(site.state, Policy(), Observer()).repair(at_a_loss=at_a_loss)
        with pytest.raises(api.RunError, match="audit log") as failure:
            api.audit(site.state)
    found = api.audit(site.state, expect=str(failure.value)[-64:])
    assert found.whole_since[:19] in found.repairs[-1]


def test_a_log_that_was_put_back_to_an_earlier_day_fails(hospitals, tmp_path):
    (site,) = hospitals()
    Study(tmp_path / "first", [site], "vpt").run()
    earlier = {path: path.read_bytes() for path in site.state.glob("audit*")}
    Study(tmp_path / "second", [site], "vpt").run()
    for path, content in earlier.items():
        path.write_bytes(content)
    with pytest.raises(api.RunError, match="lacks the study second"):
        api.audit(site.state)


def test_unfamiliar_is_blank_where_no_site_gives_sums_of_features(hospitals, tmp_path):
    (site,) = hospitals(own={"validation_share": 0.4})
    run = Study(tmp_path / "run", [site], "vpt").run()
    model = api.load_model(run.folder.model_path)
    (row,) = model.predict(site.data.with_name("5000.png"), uncertainty=True)
    assert (row.unfamiliar, run.folder.evidence()["pooled"]["unfamiliar"]) == (None, None)
    assert row.label in row.candidates
    assert "fedprompt calibrate" in model.calibration.notes[-1]
    assert not any("signals" in tensors for _, tensors in run.replies())
