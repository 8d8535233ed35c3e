"""Runs an exported graph in ONNX Runtime, beside the classifier that it was made from."""

from dataclasses import dataclass

import numpy as np
import onnxruntime
import torch
from PIL import Image

from fedprompt.client import inference
from fedprompt.client.data.dataset import Sample
from fedprompt.client.learners.base import Classifier
from fedprompt.client.onnx.preprocessing import as_pixels
from fedprompt.common.seeding import generator
from fedprompt.common.statistics.calibration import Calibration
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.tasks.base import Task

TOLERANCE = 0.005
_IMAGES = 3
# A confident model gives any probe a probability of about 1, so logarithms are compared too.
_LOG_TOLERANCE, _LOG_SHARE, _LEAST_LOG = 0.05, 0.01, -60


@dataclass(frozen=True)
class _Probes:
    side: int

    def open(self, name: str) -> Image.Image:
        """Blots of colour, which no turn or shift leaves as they are."""
        blots = generator(0, "onnx probe", name).integers(0, 256, (8, 8, 3), np.uint8)
        return Image.fromarray(blots).resize((self.side, self.side), Image.Resampling.BICUBIC)


def probe_logits(classifier: Classifier, side: int) -> Real:
    return inference.batch_logits(classifier, _samples(side))


def mismatch(
    content: bytes, side: int, logits: Real, task: Task, calibration: Calibration
) -> str | None:
    """How the graph's answers differ from those that follow from `probe_logits`, if they do."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    pixels = as_pixels(*(sample.open() for sample in _samples(side))).numpy()
    # Neither batch has the length that was traced.
    for count in (_IMAGES, 1):
        outputs = session.run(None, {"pixels": pixels[:count]})
        if found := _difference(logits[:count], task, calibration, *outputs):
            return found
    return None


def _difference(
    logits: Real,
    task: Task,
    calibration: Calibration,
    probabilities: np.ndarray,
    labels: np.ndarray,
    flagged: np.ndarray | None = None,
) -> str | None:
    if probabilities.shape != logits.shape:
        return f"its probabilities have the shape {probabilities.shape}, not {logits.shape}"
    logs = calibration.log_probabilities(logits)
    if not (gap := np.abs(probabilities - np.exp(logs)).max()) <= TOLERANCE:
        return f"its probabilities are off by {gap:.3f}"
    own = np.log(probabilities.clip(np.exp(_LEAST_LOG)))
    if not np.allclose(own, logs.clip(_LEAST_LOG), _LOG_SHARE, _LOG_TOLERANCE):
        return "its small probabilities are off"
    # Another label passes only where it nearly ties with the right one.
    best, given = (logits * task.positives(each) for each in (task.decisions(logits), labels))
    if ((best - given).sum(1) > _LOG_TOLERANCE).any():
        return "its labels differ"
    if point := calibration.operating_point:
        margins = calibration.log_odds(logits)[:, point.index] - point.log_odds
        if ((flagged != (margins >= 0)) & (np.abs(margins) > _LOG_TOLERANCE)).any():
            return "it flags other images"
    return None


def _samples(side: int) -> list[Sample]:
    return [Sample(_Probes(side), str(number)) for number in range(_IMAGES)]
