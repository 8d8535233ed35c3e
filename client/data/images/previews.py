"""Pictures of the data for a person to look at: every image, and a contact sheet."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from fedprompt.client.data.cases import spread_evenly
from fedprompt.client.data.dataset import Sample, files_of, images_of, in_threads
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.data.images.files import PREVIEW_MARK, stem
from fedprompt.client.data.splitting import hash_fraction
from fedprompt.common.errors import InputError, first_line
from fedprompt.common.files.user_files import require_outside

CONTACT_SHEET_NAME = "contact-sheet.jpg"
_MOST_TILES, _TILE, _CAPTION, _GAP = 100, 160, 28, 6
# A case has a strip of two rows, each of so many images.
_MOST_CASES, _STRIP = 24, 16


def require_apart_from_images(out: Path, data: Path, samples: Sequence[Sample]) -> None:
    folders = {(s.source, s.name.rpartition("/")[0]) for s in files_of(samples)}
    used = [source.root / name for source, name in folders if isinstance(source, Files)]
    require_outside(out, data, *used)


def claim_folder(folder: Path, flag: str) -> None:
    """Takes a folder that is new, empty or ours. Its mark keeps it from being read as data."""
    try:
        is_ours = (folder / PREVIEW_MARK).exists()
        if folder.exists() and not is_ours and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} is not an empty folder. Choose another {flag}.")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / PREVIEW_MARK).touch()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {first_line(error)}.") from error


def write_previews(samples: Sequence[Sample], folder: Path) -> None:
    """`<stem>.png` for each image; `<stem>~2.png` for the second of the same stem.

    The images that a model sees of a case are numbered: `<stem>-001.png`.
    """
    claim_folder(folder, "--preview")
    names: dict[str, str] = {}
    uses: dict[str, int] = {}
    for sample in samples:
        name = first = stem(re.split(r"[/\\]", sample.name.rstrip("/\\"))[-1]).lstrip(".")
        while name.casefold() in uses:
            uses[first.casefold()] += 1
            name = f"{first}~{uses[first.casefold()]}"
        uses[name.casefold()] = 1
        names[sample.name] = name

    def write(sample: Sample) -> None:
        # A profile of the original's colours, such as CMYK, does not fit the decoded ones.
        for number, image in enumerate(sample.images or [sample], 1):
            path = folder / f"{names[sample.name]}{f'-{number:03}' * bool(sample.images)}.png"
            image.decode().save(path, compress_level=1, icc_profile=None)

    for _ in in_threads(write, samples):
        pass


def contact_sheet(samples: Sequence[Sample]) -> Image.Image:
    """Equally many of each class, cut to their central square as the backbones cut them."""
    classes = defaultdict(list)
    for sample in sorted(samples, key=lambda sample: hash_fraction(0, sample.name)):
        classes[sample.label].append(sample)
    in_turn = filter(None, chain.from_iterable(zip_longest(*classes.values())))
    has_cases = any(len(sample.images) > 1 for sample in samples)
    most = _MOST_CASES if has_cases else _MOST_TILES
    chosen = sorted(islice(in_turn, most), key=lambda sample: (sample.label, sample.name))
    across = 1 if has_cases else 10 if len(chosen) > 25 else 5
    tiles = list(in_threads(_strip if has_cases else _tile, chosen))
    width, height = tiles[0].width + _GAP, max(tile.height for tile in tiles) + _GAP
    sheet = Image.new("RGB", (across * width, -(-len(chosen) // across) * height), "white")
    for number, tile in enumerate(tiles):
        row, column = divmod(number, across)
        sheet.paste(tile, (column * width + _GAP // 2, row * height + _GAP // 2))
    return sheet


def _tile(sample: Sample) -> Image.Image:
    tile = Image.new("RGB", (_TILE, _TILE + _CAPTION), "white")
    tile.paste(ImageOps.fit(images_of([sample])[0].decode(), (_TILE, _TILE)))
    return _with_caption(tile, f"{sample.label[:28]}\n{sample.name[-28:]}")


def _strip(case: Sample) -> Image.Image:
    """The images that a model sees of a case, or evenly many of them if it sees more."""
    images, side = images_of([case]), _TILE // 2
    strip = Image.new("RGB", (_STRIP * side, _TILE + _CAPTION), "white")
    for place, index in enumerate(spread_evenly(len(images), 2 * _STRIP)):
        row, column = divmod(place, _STRIP)
        picture = ImageOps.fit(images[index].decode(), (side - 2, side - 2))
        strip.paste(
            picture, (column * side, row * side + _TILE - side * (1 + (len(images) > _STRIP)))
        )
    return _with_caption(strip, f"{case.label[:60]}: {case.name[-100:]} ({len(images)} images)")


def _with_caption(tile: Image.Image, caption: str) -> Image.Image:
    text = caption.encode(errors="replace").decode()
    ImageDraw.Draw(tile).text((0, _TILE), text, fill="black", spacing=2)
    return tile
