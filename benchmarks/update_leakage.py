"""What a curious lead reads from one site's first update. FOLDER has the blood cells' classes."""

import argparse
from collections.abc import Callable
from random import Random
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity as cosine

from fedprompt.client.data.dataset import Sample
from fedprompt.client.data.loading import open_dataset
from fedprompt.client.gate.disclosure import check_training
from fedprompt.client.gate.policy import Policy
from fedprompt.client.learners.base import Learner, Received, new_learner
from fedprompt.client.model import store
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.model.frozen_cache import FrozenCache
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.training import train
from fedprompt.common.language.codebook import Codebook
from fedprompt.common.settings.loading import resolve

CLASSES = ("basophil", "eosinophil", "lymphocyte", "monocyte")
USUAL = {
    "backbone.model": "ViT-B-32:openai",
    "backbone.prompt_mode": "read-only",
    "classes": CLASSES,
}
POOL, SITE, SEEDS = 24, 36, 4  # Images of each class, images at the site, draws of them.
# With so heavy a prior the model never guesses a small class, whose images then weigh the same.
CURIOUS = {"training.optimizer": "sgd", "training.learning_rate": 1, "training.momentum": 0}
CURIOUS |= {"training.batch_size": SITE, "training.centring": 0, "training.prior_weight": 10}
NO_PRIOR = {"training.prior_weight": 0}
METHODS = {
    "hybrid": {"hybrid.visual_tokens": 0, "hybrid.anchor_weight": 0},
    "capt": {},
    "promptfl": {},
    "fedmgp": {"fedmgp.visual_tokens": 0, "fedmgp.diversity": "none"},
    "fedmap": {"fedmap.visual_tokens": 1, "fedmap.tsa_weight": 0} | NO_PRIOR,
}
ALL_BUT_ONE = {"training.batch_size": SITE - 1, "training.learning_rate": 1e-4} | NO_PRIOR
CASES = [(name, size, {}) for name in ("default", "curious") for size in (1, 3, 10)]
CASES += [("last batch", 10, ALL_BUT_ONE), ("two studies", 10, NO_PRIOR)]
Attempt = tuple[Tensor, list[Sample]]


def update(learner: Learner, site: list[Sample]) -> tuple[Tensor, Sample]:
    """What is read of the update, and the image that the site trained on last."""
    check_training(learner, Policy())
    counts = [sum(sample.label == name for sample in site) for name in CLASSES]
    vectors = {"prior": [n / SITE for n in counts], "text": [0.0] * 5, "visual": [0.0] * 5}
    received = Received(learner.first_prompts(), counts, 1, vectors)
    state = learner.begin(None, received)
    with patch.object(learner, "rows_to_train", wraps=learner.rows_to_train) as seen:
        train(learner, state, received, site, "site")
    sent = learner.finish(state, received)[0]
    name = next(name for name in ("offsets", "class_tokens", "text", "visual") if name in sent)
    moved = sent[name] - received.prompts[name]
    return moved[0] if name == "text" else moved, seen.call_args.args[0].samples[-1]


def jacobian(learner: Learner, name: str) -> Tensor:
    """(features, values of the prompts), of one class's text."""
    first, is_capt = learner.first_prompts(), learner.study.method == "capt"
    own = torch.cat([first["general"], first["class_tokens"][0]]) if is_capt else first["text"][0]
    copies = own.repeat(32, 1, 1, 1, 1).requires_grad_()
    sentence = learner.class_sentences([name], own.shape[-2], cut=is_capt)
    text = learner.backbone.text_features(sentence, copies)[:, 0]
    pulls = torch.eye(text.shape[1]).split(32)
    rows = torch.cat([torch.autograd.grad(text, copies, p, retain_graph=True)[0] for p in pulls])
    return rows[..., len(first.get("general", ())) :, :].flatten(1)


def reader(learner: Learner) -> Callable[[Tensor, bool], Tensor]:
    """From an update to (classes, features), by least squares. It uses no image."""
    if learner.study.method == "fedmap":  # There is no linear read-out.
        return lambda moved, is_adam: moved.flatten().expand(len(CLASSES), -1)
    if learner.study.method == "hybrid":
        return lambda moved, is_adam: moved[:, : learner.backbone.feature_width]
    parts = [jacobian(learner, name).double() for name in CLASSES]
    rows = torch.block_diag(*parts) if learner.study.method == "capt" else torch.cat(parts)
    scale = rows.norm(dim=0).clamp(min=1e-12)
    values, vectors = torch.linalg.eigh(rows.div_(scale) @ rows.T)

    def read(moved: Tensor, is_adam: bool) -> Tensor:
        """Adam's step has no scale, and is little more than signs, so it needs a larger ridge."""
        pull = vectors.T @ (rows @ (moved.flatten().double() / (1 if is_adam else scale)))
        ridge = (0.01 if is_adam else 1e-8) * values.mean()
        return (vectors @ (pull / (values + ridge))).view(len(CLASSES), -1).float()

    return read


def traces(learner: Learner, pool: list[Sample]) -> tuple[Tensor, Tensor]:
    """Each image's features or gradient, and the directions that centring takes out of them."""
    if learner.study.method == "fedmap":
        each = torch.stack([update(learner, [sample])[0].flatten() for sample in pool])
        return each, torch.linalg.qr(each.view(len(CLASSES), POOL, -1).mean(1).T)[0]
    encoded = learner.encode_prompts(learner.first_prompts())  # CAPT's always has a visual one.
    width = learner.backbone.feature_width
    each = learner.image_features(pool, encoded.get("visual"))[0, :, :width]
    # A text has unit length, so no update shows the part of a sum that lies along it.
    text = encoded.get("text", each[:0]).flatten(0, -2)
    return each, torch.linalg.qr(torch.cat([each.mean(0)[None], text[: len(CLASSES)]]).T)[0]


def attempt(learner: Learner, pool: list[Sample], case: str, size: int, seed: int) -> Attempt:
    """An update, and the images sought in it. Each seed makes another class the small one."""
    drawn, name = Random(seed).sample(pool, len(pool)), CLASSES[seed % len(CLASSES)]
    own = [sample for sample in drawn if sample.label == name][:size]
    site = own + [sample for sample in drawn if sample.label != name][: SITE - size]
    moved, last = update(learner, site)
    if case == "two studies":
        return SITE * moved - (SITE - 1) * update(learner, site[1:])[0], site[:1]
    return moved, [last] if case == "last batch" else own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("methods", nargs="*", default=list(METHODS))
    given = parser.parse_args()
    samples = sorted(open_dataset(given.folder).samples, key=lambda s: s.name)
    pool = [s for name in CLASSES for s in [s for s in samples if s.label == name][:POOL]]
    torch.set_num_threads(1)
    frozen, codebook = FrozenCache(store.frozen_folder(), 10**10), Codebook.from_templates(CLASSES)
    encoder = ImageEncoder(Backbone.load(resolve(USUAL).backbone), frozen)
    print("Median cosine with the sum, an image (highest), the closest other; rank (worst)")
    for method in given.methods:
        usual, own = USUAL | {"method": method}, METHODS[method]
        learner = new_learner(resolve(usual | CURIOUS | own), encoder, codebook)
        read, (each, blind) = reader(learner), traces(learner, pool)
        each = each - each @ blind @ blind.T
        for case, size, more in CASES[3 * (method == "fedmap") :]:  # Its defaults are slow.
            values = usual if case == "default" else usual | CURIOUS | own | more
            learner, found = new_learner(resolve(values), encoder, codebook), []
            for seed in range(SEEDS):
                moved, sought = attempt(learner, pool, case, size, seed)
                row = read(moved, case == "default")[CLASSES.index(sought[0].label)]
                row, hit = row - row @ blind @ blind.T, torch.tensor([s in sought for s in pool])
                near, whole = cosine(each, row[None]), cosine(each[hit].sum(0), row, dim=0)
                found += [(whole, c, near[~hit].max(), 1 + sum(near[~hit] > c)) for c in near[hit]]
            mid, top = torch.tensor(found).quantile(torch.tensor([0.5, 1]), dim=0)
            figures = f"{mid[0]:6.2f}{mid[1]:6.2f} ({top[1]:.2f}){mid[2]:6.2f}"
            print(f"{method:9}{case:12}{size:2}{figures}  {mid[3]:g} ({top[3]:g})", flush=True)


if __name__ == "__main__":
    main()
