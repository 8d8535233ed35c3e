"""WILDS' `metadata.csv` gives a patch's place instead of its name, and numbers for words."""

from fedprompt.client.data.tables.reading import Table
from fedprompt.common.language.names import folded, identity

_COLUMNS = ("patient", "node", "x coord", "y coord", "tumor")


def complete(table: Table) -> None:
    """Leaves any other table as it is."""
    named = dict(zip(map(folded, table.header), table.columns, strict=True))
    if not named.keys() >= set(_COLUMNS) or "image" in named:
        return
    patients, nodes, xs, ys, tumors = ([identity(c) for c in named[key]] for key in _COLUMNS)
    table.header.extend(["image", "label"])
    table.columns.append(
        [
            f"patch_patient_{patient:0>3}_node_{node}_x_{x}_y_{y}.png"
            for patient, node, x, y in zip(patients, nodes, xs, ys, strict=True)
        ]
    )
    table.columns.append([{"0": "normal", "1": "tumor"}.get(cell, "") for cell in tumors])
    if splits := named.get("split"):
        splits[:] = [{"0": "train", "1": "validation"}.get(identity(c), c) for c in splits]
