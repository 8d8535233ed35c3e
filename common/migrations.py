"""The formats of all stored files, and how an older one becomes today's.

A step is a pure function on a file's JSON content, or on the header of a file of tensors.
`files/storage.py` applies the steps as it reads and writes nothing back, so a migration that is
killed halfway loses nothing. To change a format, append a step to its constant below.
"""

import hashlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

Content = dict[str, Any]


@dataclass(frozen=True)
class Format:
    """One kind of stored file. `steps` lead from version 1 to 2, from 2 to 3, and so on."""

    steps: tuple[Callable[[Content], Content], ...] = ()

    @property
    def version(self) -> int:
        """The version that this release writes."""
        return len(self.steps) + 1

    def can_read(self, version: object) -> bool:
        return version in range(1, self.version + 1)

    def upgrade(self, content: Content, version: int) -> Content:
        """Today's form of `content`, which was stored as `version`."""
        for step in self.steps[version - 1 :]:
            content = step(content)
        return content


# Settings that no longer exist, each with its former default, which is what is now always done.
# They only ever changed training, so a model that was stored with another value predicts the same.
REMOVED_SETTINGS: dict[str, Any] = {
    "training.max_gradient_norm": 0.0,
    "privacy.clipping": "whole",
    "privacy.histogram_share": 0.25,
    "capt.prior_smoothing": 1.0,
    "hybrid.centred": True,
}


def upgrade_study(stored: Mapping[str, Any]) -> Content:
    """Today's form of a study in a run, a model or an audit log, as a table for each section.

    It is applied to a study of any age, so it leaves today's as they are.
    """

    def kept(settings: Mapping[str, Any], prefix: str) -> Content:
        return {key: v for key, v in settings.items() if prefix + key not in REMOVED_SETTINGS}

    return {
        key: kept(value, f"{key}.") if isinstance(value, dict) else value
        for key, value in kept(stored, "").items()
    }


def with_upgraded_study(content: Content) -> Content:
    """`content` with its `study` upgraded. A damaged one is left for validation to report."""
    study = content.get("study")
    return content | {"study": upgrade_study(study)} if isinstance(study, dict) else content


def upgrade_run_info(content: Content) -> Content:
    """Upgrades the study of a `run.json`, and notes the removed settings that it had changed."""
    study, changed = content.get("study"), {}
    for key, default in REMOVED_SETTINGS.items():
        section, _, name = key.partition(".")
        with suppress(KeyError, TypeError):
            if (value := (study or {})[section][name]) != default:
                changed[key] = value
    content = {key: value for key, value in content.items() if key != "may_fall_back"}
    return {"removed_settings": changed} | with_upgraded_study(content)


def upgrade_calibration(stored: Content) -> Content:
    """Today's form of a calibration in a model or a checkpoint. It leaves today's as they are."""
    upgraded = dict(stored)
    if upgraded.pop("is_multi", False):
        upgraded["task"] = "multi-label"
    detector = upgraded.get("familiarity")
    if isinstance(detector, dict) and "has_features" in detector:
        # A detector that was fitted to logits misses half of foreign images, so it is dropped.
        detector = dict(detector)
        upgraded["familiarity"] = detector if detector.pop("has_features") else None
    return upgraded


def study_as_approved_in_0_2(study: Content, section: str) -> Content:
    """A study as release 0.2.0 hashed it for an approval's code, which a steward may have on file.

    That release sent a site only the settings that made a difference to it. `section` is that of
    the study's method. A setting that is added to the schema must be dropped here too.
    """
    study = {key: dict(v) if isinstance(v, dict) else v for key, v in study.items()}

    def place(key: str) -> tuple[Content, str]:
        table, _, name = key.rpartition(".")
        return study.get(table, {}) if table else study, name

    for key, default in dict(REMOVED_SETTINGS).items():
        table, name = place(key)
        table[name] = default
    method, is_private = study["method"], study["privacy"]["epsilon"] is not None
    # Each with its default, and whether it would have made a difference.
    conditional = {
        "task": ("single-label", True),
        "anchors": ("text", True),
        "secure_aggregation": (False, True),
        "given_model": (None, True),
        "given_study": (None, True),
        "folds": (None, True),
        "data.case": (None, True),
        "data.case_images": (32, True),
        "data.tile_microns": (112, True),
        "wording.sentence": ("a photo of a {}.", True),
        "wording.names": ([], True),
        "wording.fit_article": (False, True),
        "training.prior_weight": (0, section != "hybrid"),
        "training.centring": (0, True),
        "training.max_batches": (None, not is_private),
        "training.augmentation": ("crop", study["training"]["views"] > 1),
        "promptfl.text_start": ("words", method == "promptfl"),
        "fedmgp.l2_form": (
            "mean-square",
            (method, study["fedmgp"]["diversity"]) == ("fedmgp", "l2"),
        ),
    }
    for key in (*_NEVER_SENT_IN_0_2, *conditional):
        table, name = place(key)
        default, applies = conditional.get(key, (None, False))
        if key != section and not (applies and table.get(name) != default):
            table.pop(name, None)
    return {key: value for key, value in study.items() if key != "wording" or value}


_NEVER_SENT_IN_0_2 = (
    *("backbone.corrections", "personal_prior"),
    *("hybrid", "vpt", "probe", "evidence", "sites", "validation_period", "wording.known_codes"),
    *("training.server_momentum_steps", "partition.split_seed", "partition.split_anew"),
    *("partition.max_class_train_images", "partition.max_class_evaluation_images"),
    *("partition.novel_classes", "partition.image_share"),
    *("data.encoding", "data.blank_label", "data.held_out", "data.keep_all_images"),
    *("data.series", "data.pixel_microns", "data.pacs"),
)
# In place of the digest of a query, which version 1 computed in another way. A reply that was paid
# for then answers the same round or the same kind of sum, whatever else the query says.
ANY_QUERY = "any"


def message_kind(logged: str) -> str:
    """Today's name of a kind of message in an audit log, whose lines can never be rewritten."""
    return logged.replace("Request", "Query")


def is_query_of_0_2(logged: str) -> bool:
    """Whether release 0.2.0 or an earlier one logged this kind, and so answered it."""
    return logged.endswith("Request")


def _ledger_2(ledger: Content) -> Content:
    """Version 1 charged for one image. A damaged ledger is left for validation to report."""
    with suppress(AttributeError, KeyError, TypeError):
        studies = {key: each | {"unit": "image"} for key, each in ledger["studies"].items()}
        return ledger | {"studies": studies}
    return ledger


def _release_record_2(header: Content) -> Content:
    """Version 1 knew images by name. It did not note the class weights, so any may differ.

    Each of its images was a case.
    """
    fingerprint = header["fingerprint"] or ""
    return header | {
        "secret": "features" if fingerprint else "replies",
        "groups": header["labelled"],
        "shape": {"cases": hashlib.sha256(b"null").hexdigest()}
        | ({} if fingerprint.endswith(" projected") else {"products": "not known"}),
        "known_by": "names",
    }


def _cohort_2(splits: Content) -> Content:
    """Version 1 had no patients. `Cohort.with_patients` looks them up when the run resumes."""
    first = splits.get("edition", 1) == 1
    kept = {key: value for key, value in splits.items() if key != "edition"}
    return {"novel": {}, **kept, "patients": None, "from_first_release": first}


def _comparison_2(design: Content) -> Content:
    """Version 1 had another default backbone, which a method that is added must get too."""
    with suppress(KeyError, TypeError):
        return design | {"shared": {"backbone.model": "ViT-B-16:openai"} | design["shared"]}
    return design


# A run folder
RUN_INFO = Format()
CHECKPOINT = Format()
MODEL = Format()
SUMMARY = Format()
EVIDENCE = Format()
FAILURE = Format()
FEATURE_TOTALS = Format()
COHORT = Format((_cohort_2,))

# A site's state
SITE_STATE = Format()
SITE_SPLIT = Format()
STUDY_COHORT = Format()
IMAGE_SUMMARIES = Format()
HEALTH = Format()
APPROVAL = Format()
AUDIT_LOG = Format()
LEDGER = Format((_ledger_2,))
ROSTER = Format()
RELEASE_RECORD = Format((_release_record_2,))
SNAPSHOT = Format((lambda header: header | {"query_digest": ANY_QUERY},))
SENT_SUMS = Format((lambda header: {"reply": header, "query_digest": ANY_QUERY},))
SENT_SCORES = Format()
SENT_COUNTS = Format()
OWN_SCORES = Format()
SITE_DATA = Format()
PACS_ROW = Format()

# Everything else
KIT = Format()
CONTROL_FILE = Format()
COMPARISON = Format((_comparison_2,))
EVALUATION = Format()
BACKBONE = Format()
