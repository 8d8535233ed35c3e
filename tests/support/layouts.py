"""Reads an export as a site does, and follows the advice of its notes."""

import shlex

from fedprompt.client.data.checking import decode_dataset
from fedprompt.client.data.loading import open_dataset
from fedprompt.common.settings.data import DataSettings
from scans import write_images, write_table


def read(data, classes=(), multi_label=False, **settings):
    chosen = DataSettings(**settings)
    task = "multi-label" if multi_label else "single-label"
    return decode_dataset(open_dataset(data, classes, chosen, task), chosen)


def table(root, **columns):
    """With an image for each row."""
    count = len(next(iter(columns.values())))
    columns = {"image": [f"{n:03}.png" for n in range(count)]} | columns
    write_images(root, columns["image"])
    cells = ([f'"{cell}"' for cell in row] for row in zip(*columns.values(), strict=True))
    return write_table(root, [list(columns), *cells])


def advised(dataset, about):
    """The settings in the one note that holds the words `about`."""
    (note,) = [note for note in dataset.notes if about in note]
    lines = (shlex.shlex(rest, posix=True) for rest in note.split("--set ")[1:])
    settings = {}
    for line in lines:
        line.whitespace_split = True
        key, _, value = line.get_token().partition("=")
        settings.setdefault(key.removeprefix("data."), value)
    return settings
