"""Another package's method, through the commands and on Ray's workers."""

import csv

from commands import fedprompt
from packages import with_packages
from ray_study import prompts
from studies import assert_same_prompts


def test_the_example_is_compared_exported_and_predicts(example_package, pictures, tmp_path):
    def succeeds(*arguments):
        result = fedprompt(*arguments, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        return result.stdout

    with with_packages(example_package):
        table = succeeds(
            *("compare", "--methods", "vpt,fedprox", "--seeds", 1, "--set", "fedprox.weight=0"),
            *("--data", pictures, "--backbone", "tiny", "--clients", 2, "--rounds", 2),
            *("--out", "out"),
        )
        assert "fedprox" in table
        theirs, ours = (next(tmp_path.glob(f"out/{name}/seed-*")) for name in ("fedprox", "vpt"))
        assert_same_prompts(prompts(theirs), prompts(ours))
        succeeds("export", theirs, "--out", "model.safetensors")
        rows = succeeds("predict", "model.safetensors", pictures / "test")
        assert len(list(csv.DictReader(rows.splitlines()))) == 40
