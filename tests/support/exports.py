"""ONNX files, run beside the models that they came from."""

import numpy as np
import onnxruntime
from PIL import Image

from fedprompt import api
from fedprompt.client.learners.base import new_learner, to_arrays
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.model.pull import pull
from fedprompt.client.onnx.preprocessing import as_pixels
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.language.vocabulary import settle_vocabulary
from studies import study


def untrained(method, settings=None):
    """A model file whose first prompts are shaken, so that none is zero."""
    found = settle_vocabulary(study(method, settings))
    chosen, random = found.study.backbone, np.random.default_rng(0)
    encoder = ImageEncoder(Backbone.from_folder(pull(chosen.model), chosen))
    first = to_arrays(new_learner(found.study, encoder, found.codebook).first_prompts())
    prompts = {k: v + random.normal(0, 0.02, v.shape).astype(v.dtype) for k, v in first.items()}
    return ModelFile(prompts, found.study, found.codebook, 0)


def open_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def metadata(session):
    return session.get_modelmeta().custom_metadata_map


def write_images(folder, width, height, count=5):
    folder.mkdir()
    random, paths = np.random.default_rng(1), [folder / f"{n}.png" for n in range(count)]
    for path in paths:
        blots = Image.fromarray(random.integers(0, 256, (5, 5, 3), np.uint8))
        blots.resize((width, height), Image.Resampling.BICUBIC).save(path)
    return paths


def pixels_of(paths):
    return as_pixels(*(Image.open(path).convert("RGB") for path in paths)).numpy()


def assert_exports_alike(model: api.Model, folder):
    """Returns the file."""
    session = open_session(path := model.export(folder / "model.onnx"))
    side = int(metadata(session)["side"])
    images = write_images(folder / "images", side, side)
    probabilities, labels = session.run(["probabilities", "label"], {"pixels": pixels_of(images)})
    predictions = list(model.predict(images))
    expected = [list(each.probabilities.values()) for each in predictions]
    np.testing.assert_allclose(probabilities, expected, atol=0.005)
    np.testing.assert_allclose(probabilities, expected, atol=1e-12, rtol=0.05)
    assert [model.study.classes[label] for label in labels] == [p.label for p in predictions]
    return path
