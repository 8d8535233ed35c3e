"""Classifies images with an exported model: python onnx_predict.py MODEL.onnx PATH...

A folder is one case, such as the slices of a volume, and gets one row.
It needs only onnxruntime, numpy and pillow.
"""

import csv
import json
import os
import sys
from pathlib import Path

# Otherwise ONNX Runtime reports its use to its maker.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

FITS = {"crop": ImageOps.fit, "stretch": Image.Image.resize, "pad": ImageOps.pad}


def read_pixels(path, about):
    """(1, 3, side, side) from 0 to 1, of an image with 8 bits a channel."""
    try:
        with Path(path).open("rb") as stream, Image.open(stream) as file:
            if file.mode.startswith(("I", "F")) or ";16" in str(file.tile):
                sys.exit(f"{path} has more than 8 bits a channel. Convert it first.")
            if file.format == "TIFF" and file.n_frames > 1:
                sys.exit(f"{path} has several pages. Convert it first.")
            image = ImageOps.exif_transpose(file).convert("RGBA")
    except OSError as error:
        window = json.loads(about.get("window", "null"))
        greys = f" with the window {window} (centre, width)" if window else ""
        sys.exit(f"Cannot read {path}: {error}. Convert DICOM to PNG first{greys}.")
    background = Image.new("RGBA", image.size, about.get("background", "white"))
    image = Image.alpha_composite(background, image).convert("RGB")
    side, resampling = int(about["side"]), Image.Resampling[about["resampling"].upper()]
    square = FITS[about["fit"]](image, (side, side), resampling)
    return np.asarray(square, np.float32).transpose(2, 0, 1)[None] / 255


def pool(probabilities, about):
    """A case's outputs from its images' (images, classes): its logits are the mean of theirs."""
    each = probabilities.astype(float).clip(1e-38, 1 - 2**-25)
    has_findings = about["task"] == "multi-label"
    logits = np.log(each / (1 - each) if has_findings else each).mean(0)
    raw, odds = logits - json.loads(about["offsets"]), np.exp(logits)
    pooled = odds / (1 + odds if has_findings else odds.sum())
    outputs = [pooled, raw > 0 if has_findings else raw.argmax()]
    if "flagged_class" in about:
        index = json.loads(about["classes"]).index(about["flagged_class"])
        outputs.append(pooled[index] >= float(about["flagged_probability"]))
    return outputs


def classify(session, path, about):
    is_case = Path(path).is_dir()
    files = sorted(Path(path).iterdir()) if is_case else [path]
    outputs = session.run(None, {"pixels": np.concatenate([read_pixels(f, about) for f in files])})
    return pool(outputs[0], about) if is_case else [output[0] for output in outputs]


def main(model, *paths):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    about = session.get_modelmeta().custom_metadata_map
    classes = json.loads(about["classes"])
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "label", *classes, *["flagged"] * ("flagged_class" in about)])
    for path in paths:
        probabilities, label, *flagged = classify(session, path, about)
        named = label.nonzero()[0] if about["task"] == "multi-label" else [label]
        text = "|".join(classes[index] for index in named)
        writer.writerow([path, text, *(f"{p:.6f}" for p in probabilities), *flagged])


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
