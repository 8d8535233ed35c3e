"""Traces a classifier, with its calibration and decision rule, into an ONNX graph."""

import onnx_ir
import torch
from onnx_ir.passes import common as passes
from torch import Tensor, nn

from fedprompt.client.data.dataset import Sample
from fedprompt.client.learners.base import Classifier
from fedprompt.client.model.backbone import quiet_libraries
from fedprompt.client.model.pixel_encoder import Pixels
from fedprompt.client.task import TorchTask
from fedprompt.common.statistics.calibration import MOST_ODDS, Calibration

OPSET = 20


class CalibratedModel(nn.Module):
    """From pixels (images, 3, side, side) between 0 and 1 to the tensors named in `outputs`."""

    def __init__(self, classifier: Classifier, task: TorchTask, calibration: Calibration) -> None:
        super().__init__()
        self._classifier, self._task, self._calibration = classifier, task, calibration
        self._offsets = torch.tensor(calibration.offsets, dtype=torch.float32)
        self.outputs = ["probabilities", "label"] + ["flagged"] * bool(calibration.operating_point)

    def forward(self, pixels: Tensor) -> tuple[Tensor, ...]:
        logits = self._classifier([Sample(Pixels(pixels), "pixels")]).float()
        calibrated = logits / self._calibration.temperature + self._offsets
        outputs = self._task.graph_outputs(logits, calibrated)
        if (point := self._calibration.operating_point) is None:
            return outputs
        # As log-odds, since float32 cannot tell probabilities near 1 apart.
        log_odds = self._task.graph_log_odds(calibrated, point.index)
        return *outputs, log_odds.clamp(-MOST_ODDS, MOST_ODDS) >= point.log_odds


def trace(module: CalibratedModel, side: int) -> onnx_ir.Model:
    """Only the weights that the pass reads are in the graph, and so no text tower."""
    example, shapes = (torch.zeros(2, 3, side, side),), ({0: torch.export.Dim.DYNAMIC},)
    # The exporter's warnings are about its own insides. The file is checked afterwards.
    with quiet_libraries(), torch.no_grad():
        traced = torch.export.export(module.eval(), example, dynamic_shapes=shapes, strict=False)
        # The exporter lacks this twin of `all`, which transformers' assertions use.
        aten = torch.ops.aten
        for node in traced.graph.find_nodes(op="call_function", target=aten._is_all_true.default):
            node.target = aten.all.default
        traced.graph_module.recompile()
        program = torch.onnx.export(
            traced,
            input_names=["pixels"],
            output_names=module.outputs,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model: onnx_ir.Model = program.model
    passes.DeduplicateHashedInitializersPass()(model)
    _strip(model)
    return model


def _strip(model: onnx_ir.Model) -> None:
    """The exporter notes source files and stack traces, and names the batch's axis at random."""
    passes.ClearMetadataAndDocStringPass()(model)
    graph = model.graph
    ends = [*graph.inputs, *graph.outputs]
    inner = [value for node in graph.all_nodes() for value in node.outputs]
    for value in (*ends, *inner, *graph.initializers.values()):
        value.metadata_props.clear()
    for value in ends:
        assert value.shape is not None
        value.shape = onnx_ir.Shape(["N", *value.shape[1:]])
