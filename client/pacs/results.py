"""A prediction as DICOM, in the patient's own study: a Structured Report and its heat map."""

import hashlib
import logging
import re
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

import highdicom as hd
import numpy as np
from PIL import Image
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.uid import generate_uid
from pydicom.valuerep import DA, TM

from fedprompt.client.data.images.dicom import RESULT_MARK
from fedprompt.common.tasks.base import Prediction

_SCHEME = "99FEDPROMPT"
_CAUTION = "Research output of a model. It is not a medical device, and not for diagnosis."
_SERIES_NUMBER = 9900
# highdicom reads these, and a file may lack them, though the standard wants them at least empty.
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
_PARSERS: dict[str, Callable[[str], object]] = {
    "PatientSex": hd.PatientSexValues,
    **{"PatientBirthDate": DA, "StudyDate": DA, "StudyTime": TM},
}
_LONGEST_MEANING = 64

logging.getLogger("highdicom").setLevel(logging.CRITICAL)  # It quotes patients' data.


def result_instances(
    prediction: Prediction,
    sources: Sequence[Dataset],
    picture: Image.Image,
    model: str,
    digest: str,
) -> list[Dataset]:
    """`sources` are the headers of the case's files, all of one study.

    The UIDs follow from them and from the model's `digest`, so a second run makes the same ones.
    """
    origin = [digest, *sorted(str(each.SOPInstanceUID) for each in sources)]

    def uid(purpose: str) -> str:
        return generate_uid(entropy_srcs=[purpose, *origin])

    def identity(kind: str, number: int) -> dict[str, Any]:
        return {
            "series_instance_uid": uid(f"series of the {kind}"),
            "sop_instance_uid": uid(kind),
            "series_number": _SERIES_NUMBER + number,
            "instance_number": 1,
            "series_description": f"{RESULT_MARK} {kind}",
            "manufacturer": "fedprompt",
            "software_versions": metadata.version("fedprompt"),
        }

    for each in sources:
        _clean_header(each)
    content = _report_content(prediction, sources, model, digest, uid("finding"))
    report = hd.sr.ComprehensiveSR(sources, content, is_complete=True, **identity("result", 0))
    capture = hd.sc.SCImage.from_ref_dataset(
        sources[0],
        np.asarray(picture),
        photometric_interpretation="RGB",
        bits_allocated=8,
        coordinate_system="PATIENT",
        patient_orientation=("L", "P"),
        **identity("heat map", 1),
    )
    # It holds several images, of any plane.
    for name in ("PatientOrientation", "Laterality"):
        setattr(capture, name, None)
    capture.ImageType = ["DERIVED", "SECONDARY"]
    # Our own text names no patient, but the images in it may.
    stated = {each.get("BurnedInAnnotation") for each in sources}
    if "YES" in stated or stated == {"NO"}:
        capture.BurnedInAnnotation = "YES" if "YES" in stated else "NO"
    capture.ImageComments = _CAUTION
    for instance in (report, capture):
        instance.copy_patient_and_study_information(sources[0])
        instance.SpecificCharacterSet = "ISO_IR 192"
        instance.ContentQualification = "RESEARCH"
    return [report, capture]


def _clean_header(source: Dataset) -> None:
    """Brings its text to UTF-8, and empties what may be empty if it is missing or not valid."""
    source.decode()
    source.SpecificCharacterSet = "ISO_IR 192"
    for name in _MAY_BE_EMPTY:
        source.setdefault(name, None)
    for name, parse in _PARSERS.items():
        try:
            text = str(source.get(name) or "").strip()
            if text and not (parse(text) and re.fullmatch(r"[\dA-Z]+(\.\d+)?", text)):
                raise ValueError
        except ValueError:
            setattr(source, name, None)


def _report_content(
    prediction: Prediction, sources: Sequence[Dataset], model: str, digest: str, finding_uid: str
) -> hd.sr.MeasurementReport:
    """Template 1500, with the label as a coded value and a measurement for each class."""
    algorithm = hd.sr.AlgorithmIdentification(f"fedprompt: {model}", digest[:16])
    findings = (
        prediction.label.split("|")
        if prediction.label not in prediction.logits
        else [prediction.label]
    )
    group = hd.sr.MeasurementsAndQualitativeEvaluations(
        hd.sr.TrackingIdentifier(finding_uid, _CAUTION),
        measurements=[
            hd.sr.Measurement(
                _code(f"Probability of {name}"),
                round(value, 6),
                codes.UCUM.NoUnits,
                algorithm_id=algorithm,
            )
            for name, value in prediction.probabilities.items()
        ],
        qualitative_evaluations=[
            hd.sr.QualitativeEvaluation(
                _code("Predicted class"), _code(name or "none of the findings")
            )
            for name in findings
        ],
        source_images=[
            hd.sr.SourceImageForMeasurementGroup(s.SOPClassUID, s.SOPInstanceUID) for s in sources
        ],
    )
    device = hd.sr.DeviceObserverIdentifyingAttributes(
        generate_uid(entropy_srcs=[digest]), name=f"fedprompt: {model}"
    )
    return hd.sr.MeasurementReport(
        hd.sr.ObservationContext(
            observer_device_context=hd.sr.ObserverContext(codes.DCM.Device, device)
        ),
        procedure_reported=hd.sr.CodedConcept("363679005", "SCT", "Imaging procedure"),
        imaging_measurements=[group],
    )


def _code(meaning: str) -> hd.sr.CodedConcept:
    """In a private coding scheme, since a study's classes are free text."""
    text = "".join(c if c.isprintable() and c != "\\" else " " for c in meaning)
    cut = text.encode()[:_LONGEST_MEANING].decode(errors="ignore")
    return hd.sr.CodedConcept(hashlib.sha256(meaning.encode()).hexdigest()[:16], _SCHEME, cut)
