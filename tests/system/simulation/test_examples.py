"""Each study file in examples/ runs a round on `tiny`, on made-up images of its own classes."""

import numpy as np
import pytest

from fedprompt.common.language.codebook import AUTO, open_codebook
from fedprompt.common.settings.loading import given_values, resolve
from pictures import write_class_folders
from studies import EXAMPLES, Federation

STUDIES = sorted(path for path in EXAMPLES.rglob("*.toml") if path.name != "pyproject.toml")


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: path.stem)
def test_an_example_runs_a_round(tmp_path, path):
    values = given_values(path, {})
    study = resolve(values)
    assert study.name == path.stem
    classes = study.classes or [f"kind {number}" for number in range(20)]
    if study.codebook not in (None, AUTO) and not study.classes:
        classes = list(open_codebook(study.codebook, None).descriptions)
    colours = np.random.default_rng(0).integers(0, 256, (len(classes), 3))
    per_class = max(12, 8 * (study.partition.clients or 8) // len(classes))
    data = write_class_folders(
        tmp_path / "data", per_class, 0, dict(zip(classes, colours, strict=True))
    )
    small = {"backbone.model": "tiny", "backbone.image_size": 32, "rounds": 1, "data.path": data}
    if "oneshot.layers" in values:  # `tiny` has only two.
        small["oneshot.layers"] = [1]
    kept = {"classes": study.classes, "partition.clients": study.partition.clients}
    summary = (
        Federation(tmp_path / "run", data, study.method, values | kept | small)
        .run()
        .folder.summary()
    )
    assert (summary["rounds_completed"], summary["missing"]) == (1, {})
    assert len(summary["sites"]) == (study.partition.clients or 8)
    assert ("base_to_novel" in summary) == ("base-to-novel" in path.stem)
