"""Whether heat maps point at what a model uses, on dermoscopy images with outlined lesions.

    python benchmarks/heat_maps.py RUN MASKS [--part test]

RUN is a simulation's folder. MASKS has outlines under the names of some of its images, and each of
those that lies in the part is explained.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fedprompt import api
from fedprompt.client.data.cohort import open_sites
from fedprompt.client.data.dataset import Sample
from fedprompt.client.heatmaps.explaining import Explainer
from fedprompt.client.learners.base import new_learner
from fedprompt.client.model.pixel_encoder import PixelEncoder, Pixels
from fedprompt.client.prediction import load_learner
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.tasks.base import Prediction

HIDDEN_SHARE = 0.2


def hide(pixels: torch.Tensor, ranks: np.ndarray) -> torch.Tensor:
    """The highest fifth of the cells of `ranks` take the image's mean colour."""
    cells = torch.tensor(ranks >= np.quantile(ranks, 1 - HIDDEN_SHARE)).float()
    cover = torch.nn.functional.interpolate(cells[None, None], pixels.shape[1:])[0].bool()
    return torch.where(cover, pixels.mean((1, 2), keepdim=True), pixels)


def is_inside(lesion: torch.Tensor, evidence: np.ndarray) -> bool:
    """Whether the centre of the hottest cell lies in the lesion."""
    cell = np.array(np.unravel_index(evidence.argmax(), evidence.shape))
    row, column = ((cell + 0.5) / evidence.shape * len(lesion)).astype(int)
    return bool(lesion[row, column])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("masks", type=Path)
    parser.add_argument("--part", default="test")
    arguments = parser.parse_args()
    model, study = (
        ModelFile.read(arguments.run / "model.safetensors"),
        api.load_run(arguments.run).study,
    )
    learner, random = load_learner(model), np.random.default_rng(0)
    prompts, backbone, classes = learner.tensors(model.prompts), learner.backbone, study.classes
    explainer = Explainer(learner, prompts, learner.classifier(prompts, classes))
    on_pixels = new_learner(study, PixelEncoder(backbone, lambda x: x), model.codebook)
    classify = torch.no_grad()(on_pixels.classifier(prompts, classes))
    grey = backbone.preprocess(Image.new("RGB", (64, 64), "grey"))[0]

    rows = []
    for parts in open_sites(arguments.run, study).values():
        for case in parts[arguments.part]:
            if not (mask := arguments.masks / f"{Path(case.name).stem}.png").exists():
                continue
            pixels = backbone.preprocess(case.open())
            lesion = backbone.preprocess(Image.open(mask).convert("RGB"))[0] > grey
            logits = classify([Sample(Pixels(pixels[None]), "")])[0]
            best, named = int(logits.argmax()), dict(zip(classes, logits.tolist(), strict=True))
            prediction = Prediction("", classes[best], named, named)
            hot = explainer.explain(case, prediction).panels[0].evidence
            centred = -np.hypot(*(np.indices(hot.shape) - (len(hot) - 1) / 2))
            centred = centred + 0.01 * random.random(hot.shape)
            hidden = [hide(pixels, ranks) for ranks in (hot, random.random(hot.shape), centred)]
            falls = logits[best] - classify([Sample(Pixels(torch.stack(hidden)), "")])[:, best]
            rows.append(
                [
                    *falls.tolist(),
                    is_inside(lesion, hot),
                    is_inside(lesion, centred),
                    float(lesion.float().mean()),
                ]
            )

    hot, drawn, centre, *inside = np.array(rows).T
    print(f"{study.method} on {backbone.name} ({study.backbone.prompt_mode}), {len(rows)} images")
    for name, falls in (("hottest", hot), ("random", drawn), ("central", centre)):
        error = falls.std(ddof=1) / len(falls) ** 0.5
        print(f"Hiding the {name} fifth lowers the logit by {falls.mean():.2f} ± {error:.2f}")
    print(f"The hottest fifth lowers it more than the random one in {np.mean(hot > drawn):.0%}")
    for name, hits in zip(("the peak", "the centre", "a random point"), inside, strict=True):
        print(f"Inside the lesion: {name}, {hits.mean():.0%}")


if __name__ == "__main__":
    main()
