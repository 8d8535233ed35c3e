import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from commands import fedprompt
from fedprompt import api
from fedprompt.client.learners.base import new_learner
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.common.errors import InputError
from fedprompt.common.language.vocabulary import load_codebook, settle_vocabulary
from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import parse_assignment
from fedprompt.common.settings.study import Study
from fedprompt.common.settings.wording import WordingSettings
from fedprompt.simulation.preparation import plan_resumed
from learning import samples_of
from pictures import COLOURS, write_class_folders
from studies import METHODS, Federation, study

CODES = ("akiec", "BCC", "mel", "nv")
WORDS = ("actinic keratosis", "basal cell carcinoma", "melanoma", "melanocytic nevus")


def vocabulary(method, classes, settings=None):
    return settle_vocabulary(study(method, {"classes": classes} | (settings or {})))


@pytest.fixture(scope="module")
def coded(tmp_path_factory):
    colours = dict(zip(CODES, COLOURS.values(), strict=True))
    return write_class_folders(tmp_path_factory.mktemp("coded"), 20, colours=colours)


@pytest.mark.parametrize("method", [*METHODS, "zeroshot"])
def test_codes_give_the_logits_of_their_words(tiny, pictures, method):
    def logits(classes, **settings):
        found = vocabulary(method, classes, {"fedmap.codebook": None} | settings)
        learner = new_learner(found.study, ImageEncoder(tiny), found.codebook)
        assert found.study.classes == classes
        prompted = learner.classifier(learner.first_prompts(), classes)(samples_of(pictures)[:2])
        return torch.cat([prompted.flatten(), learner.zero_shot_text(classes).flatten()])

    assert logits(CODES).equal(logits(WORDS))
    assert not logits(CODES).equal(logits(CODES, **{"wording.known_codes": False}))


@pytest.mark.parametrize(
    ("article", "names"),
    [
        ("an", "Ankle_boot eosinophil ulcer unusual_cell uninfected X-ray MRI scc HSIL Ödem 8 18"),
        ("an", "hourglass umbilical_hernia onychomycosis nv"),
        ("a", "bag T-shirt uterus unilateral_cyst European_wasp one-sided U-net CT 1 110 猫"),
        ("a", "melanoma NORMAL shirt xanthoma hernia lymphocyte rhinitis fracture"),
    ],
)
def test_every_sentence_has_the_article_that_its_class_needs(article, names):
    classes = tuple(names.split())
    for method in ("vpt", "fedmap"):
        for name, texts in vocabulary(method, classes).texts().items():
            assert all(t.endswith(f" {article} {name.replace('_', ' ')}.") for t in texts), texts


@pytest.mark.parametrize(
    ("sentence", "name", "text"),
    [
        ("a scan of an {}", "cyst", "a scan of a cyst"),
        ("A {} on a slide", "egg", "An egg on a slide"),
        ("hepatitis A {}", "infection", "hepatitis A infection"),
        ("a retina {}", "image", "a retina image"),
    ],
)
def test_only_the_article_before_the_class_changes(sentence, name, text):
    assert WordingSettings(sentence=sentence, fit_article=True).text(name) == text


def test_a_stored_study_keeps_the_sentences_that_it_was_trained_with(tiny):
    new = vocabulary("fedmap", ("ankle boot", "bag")).study
    stored = new.model_dump(mode="json")
    del stored["wording"]["fit_article"]
    old = Study.model_validate(stored)
    assert load_codebook(old).descriptions["ankle boot"][0] == "a photo of a ankle boot."
    for each, article in ((old, "a"), (Study.model_validate_json(new.model_dump_json()), "an")):
        expected = tiny.text.tokenize([f"a photo of {article} ankle boot."], [""]).ids
        assert tiny.text.class_sentences(["ankle boot"], each.wording).ids.equal(expected)
    for tokens, cut in ((16, False), (2, True)):  # Learned tokens take the article's place.
        ids = [
            tiny.text.class_sentences(new.classes, s.wording, tokens, cut).ids for s in (old, new)
        ]
        assert ids[0].equal(ids[1])


def test_a_code_among_strangers_stays_as_it_is():
    assert vocabulary("vpt", ("ak", "ca", "ny")).texts()["ak"] == ["a photo of an ak."]


@pytest.mark.parametrize(
    ("classes", "settings", "codebook"),
    [
        (CODES, {}, "skin-lesions"),
        (("basophil", "ig", "platelet"), {}, "blood-cells"),
        (("benign", "malignant"), {}, None),
        (("normal", "tumor"), {}, None),
        (CODES, {"fedmap.codebook": None}, None),
        (CODES, {"wording.sentence": "a scan of {}"}, None),
    ],
)
@pytest.mark.parametrize("method", ["fedmap", "hybrid"])
def test_a_codebook_is_chosen_where_the_names_tell(method, classes, settings, codebook):
    found = vocabulary(method, classes, settings)
    assert found.study.codebook == codebook
    assert ("templates" in found.codebook.source) == (codebook is None)
    assert ("is used" in found.notes[-1]) == (codebook is not None)


def test_the_users_words_come_first():
    typed = ["wording.names=NV=common mole", "wording.sentence={} under a {dermatoscope}"]
    texts = vocabulary("fedmap", CODES, dict(map(parse_assignment, typed))).texts()
    assert texts["nv"] == ["common mole under a {dermatoscope}"]
    assert texts["mel"] == ["melanoma under a {dermatoscope}"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"wording.sentence": "a scan"}, "needs one {}"),
        ({"wording.names": {"mell": "x"}}, "none of the classes. Did you mean 'mel'"),
        ({"wording.names": {"nv": "Melanoma"}}, "could not be told apart"),
        ({"wording.names": {"nv": "_"}}, "no words"),
    ],
)
def test_bad_wording_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        vocabulary("promptfl", CODES, settings)


@given(st.lists(st.sampled_from(["a", "scan", "of,", "x-ray"]), max_size=7), st.integers(1, 9))
def test_prompts_never_cover_the_class(tiny, lead, tokens):
    wording = WordingSettings(sentence=" ".join([*lead, "({})."]))
    text = tiny.text
    for cut in (False, True):
        ids = text.class_sentences(["cell"], wording, tokens, cut).ids[0].tolist()
        assert text.tokenizer.encode("cell")[0] in ids[1 + tokens :]
        assert text.embedding.weight[ids[1 : 1 + tokens]].equal(
            text.lead_embeddings(wording, tokens)
        )


def test_a_run_keeps_its_labels_and_resumes_with_the_same_command(tmp_path, coded):
    settings = {"classes": (), "rounds": 1, "wording.names": {"nv": "mole"}}
    folder = Federation(tmp_path / "run", coded, "capt", settings).run().folder
    assert set(folder.summary()["per_class"]) == set(CODES)
    again = plan_resumed(folder, {"wording.names": {"nv": "mole"}, "rounds": 2}, Observer())
    assert again.info.study.wording == folder.info().study.wording
    with pytest.raises(InputError, match=r"wording\.names"):
        plan_resumed(folder, {"wording.names": {"nv": "spot"}}, Observer())


def test_check_shows_the_prompts_that_a_run_uses(tmp_path, coded):
    planned = Federation(tmp_path / "run", coded, "fedmap", {"classes": ()}).plan.info.codebook
    assert api.check(coded).prompts == {k: list(v) for k, v in planned.descriptions.items()}
    shown = fedprompt("check", coded, "--set", "wording.sentence=a scan of {}").stdout
    assert "nv: a scan of melanocytic nevus\n" in shown


@pytest.mark.parametrize("classes", [("AK", "TX"), ("ak", "akiec", "mel")])
def test_doubtful_codes_get_no_codebook(classes):
    chosen = settle_vocabulary(study("fedmap", {"classes": classes})).study
    assert (chosen.codebook, chosen.wording.words(classes[0])) == (None, classes[0])
