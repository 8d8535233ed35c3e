"""Writes a model, with its backbone, as one ONNX file that has been run and checked."""

import json
from dataclasses import replace
from pathlib import Path

import onnx_ir
import torch

from fedprompt.client.inference import model_classifier
from fedprompt.client.learners.base import Classifier, Learner, new_learner
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.model.image_encoder import LayerPooling
from fedprompt.client.model.pixel_encoder import PixelEncoder
from fedprompt.client.model.store import LOCAL_DIR
from fedprompt.client.onnx import checking
from fedprompt.client.onnx.graph import CalibratedModel, trace
from fedprompt.client.onnx.preprocessing import Preprocessing, find_preprocessing, find_resizing
from fedprompt.client.prediction import load_learner
from fedprompt.common.errors import InputError, first_line
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.files.storage import write_atomically
from fedprompt.common.settings.loading import amend
from fedprompt.common.statistics.calibration import Calibration

FORMAT = 1
# Protobuf's limit, less room for the graph itself.
MOST_BYTES = 2**31 - 2**24
_DECODING = (
    "Turn the image upright by its EXIF orientation, put transparency on `background`, and give it "
    "as RGB with 8 bits a channel. For a grey DICOM file apply its rescale, then `window` (centre "
    "and width, linear) or if that is null the file's own, and invert MONOCHROME1. Resize to "
    "`side` by `fit` and `resampling`, and divide by 255. The graph crops and normalises."
)


def write_onnx(model: ModelFile, path: Path) -> None:
    """Raises `InputError`, and writes nothing, unless the graph answers as the model does."""
    study = amend(model.study, {"compute.device": "cpu", "compute.precision": "fp32"})
    learner = load_learner(replace(model, study=study))
    _require_room(_weight_bytes(learner))
    backbone, preprocessing = learner.backbone, find_preprocessing(learner.backbone)
    calibration = model.calibration or Calibration.identity(learner.task)
    logits = checking.probe_logits(_classifier(learner, model), preprocessing.side)
    refusal = f"This {study.method} model cannot be exported to ONNX"
    try:
        traceable = new_learner(study, PixelEncoder(backbone, preprocessing), model.codebook)
        graph = trace(
            CalibratedModel(_classifier(traceable, model), learner.task, calibration),
            preprocessing.side,
        )
        graph.metadata_props.update(_metadata(model, backbone, preprocessing))
        content = _serialized(graph)
        del graph
        mismatch = checking.mismatch(content, preprocessing.side, logits, learner.task, calibration)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The tracer's and the runtime's errors have no common type.
        raise InputError(f"{refusal}: {first_line(error.__cause__ or error)}.") from error
    if mismatch:
        raise InputError(f"{refusal}: in ONNX Runtime {mismatch}.")
    if path.exists():
        raise InputError(f"{path} appeared during the export. Give the model a new file name.")
    write_atomically(path, content)


@torch.no_grad()
def _classifier(learner: Learner, model: ModelFile) -> Classifier:
    return model_classifier(learner, learner.tensors(model.prompts))


def _weight_bytes(learner: Learner) -> float:
    """An estimate. A pass that stops at a middle layer leaves the later ones out."""
    backbone, need = learner.backbone, learner.need
    share = need.depth / max(1, backbone.extractor.layers) if isinstance(need, LayerPooling) else 1
    return share * sum(weight.nbytes for weight in backbone.network.visual.parameters())


def _serialized(graph: onnx_ir.Model) -> bytes:
    tensors = (value.const_value for value in graph.graph.initializers.values())
    _require_room(sum(tensor.nbytes for tensor in tensors if tensor is not None))
    content: bytes = onnx_ir.to_proto(graph).SerializeToString()
    return content


def _require_room(size: float) -> None:
    if size > MOST_BYTES:
        raise InputError(
            f"This model's weights take {size / 2**30:.2f} GB, and one ONNX file holds under 2 GB. "
            "Export it as .safetensors, or train on a smaller backbone."
        )


def _metadata(model: ModelFile, backbone: Backbone, preprocessing: Preprocessing) -> dict[str, str]:
    study, is_local = model.study, backbone.name.startswith(LOCAL_DIR)
    fit, resampling = find_resizing(backbone, preprocessing)
    entries = {
        "format": FORMAT,
        "classes": json.dumps(study.classes, ensure_ascii=False),
        "task": study.task,
        "side": preprocessing.side,
        "fit": fit,
        "resampling": resampling,
        "window": json.dumps(study.data.window),
        "case_images": study.data.case_images,
        "tile_microns": study.data.tile_microns,
        "offsets": json.dumps(
            model.calibration.offsets if model.calibration else [0] * len(study.classes)
        ),
        "background": "white",
        "decoding": _DECODING,
        "method": study.method,
        "backbone": LOCAL_DIR.rstrip(":") if is_local else backbone.name,
        "backbone_fingerprint": backbone.fingerprint,
        "round": model.round,
        "site": model.site,
        "calibrated": json.dumps(model.calibration is not None),
    }
    if point := model.calibration and model.calibration.operating_point:
        entries["flagged_class"] = study.classes[point.index]
        entries["flagged_probability"] = point.probability
    return {key: str(value) for key, value in entries.items() if value is not None}
