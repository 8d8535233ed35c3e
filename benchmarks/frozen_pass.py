"""Times our frozen pass against the library's own, in turns, in one process."""

import argparse
import time
from statistics import median

import torch

from fedprompt.client.model.backbone import Backbone, open_network
from fedprompt.client.model.device import Device
from fedprompt.client.model.pull import pull
from fedprompt.common.settings.study import BackboneSettings, ComputeSettings

_NAMES = ("hf:facebook/dinov2-small", "hf:google/vit-base-patch16-224", "ViT-B-32:openai")


@torch.no_grad()
def measure(name, device, repeats, images):
    ours = Backbone.from_folder(pull(name), BackboneSettings(model=name), device)
    theirs = open_network(name, pull(name))  # Untouched by us.
    theirs.model.to(device.kind, torch.bfloat16 if ours.device.mixed_precision else torch.float)
    pixels = torch.randn(images, 3, ours.image_size, ours.image_size, device=device.kind)
    passes = {
        "library": theirs.encode_image,
        "ours": ours.extractor.features,
        "with keys and values": ours.image.frozen_pass,
    }
    seconds = {label: [] for label in passes}
    for _ in range(repeats + 1):
        for label, run in passes.items():
            start = time.perf_counter()
            with ours.device.autocast():
                result = run(pixels)
            getattr(result, "features", result).cpu()
            seconds[label].append(time.perf_counter() - start)
    each = {label: 1000 * median(taken[1:]) / images for label, taken in seconds.items()}
    print(f"{name}, {ours.device}: " + ", ".join(f"{k} {ms:.1f} ms" for k, ms in each.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbones", nargs="*", default=_NAMES)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--images", type=int, default=4)
    given = parser.parse_args()
    torch.set_num_threads(1)
    usual = Device.choose(ComputeSettings())
    for name in given.backbones:
        for is_mixed in sorted({False, usual.mixed_precision}):
            measure(name, Device(usual.kind, is_mixed), given.repeats, given.images)


if __name__ == "__main__":
    main()
