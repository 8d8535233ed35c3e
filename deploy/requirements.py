"""Prints what an image installs, from pyproject.toml:  python deploy/requirements.py server"""

import argparse
import re
import tomllib
from pathlib import Path

_REQUIREMENT = re.compile(r"(?P<name>[\w.-]+)(\[.*?\])?(?P<versions>.*)")
_SITE_EXTRAS = ("pacs", "slides")


def lists() -> dict[str, list[str]]:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    site = project["project"]["dependencies"]
    extras = project["project"]["optional-dependencies"]
    versions = {
        found["name"]: found["versions"] for found in map(_REQUIREMENT.match, site) if found
    }
    return {
        # Without extras, since Flower's brings Ray.
        "server": [name + versions[name] for name in project["dependency-groups"]["server"]],
        "site": site + [each for name in _SITE_EXTRAS for each in extras[name]],
        "build": project["build-system"]["requires"],
    }


if __name__ == "__main__":
    known = lists()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("list", choices=known, help="an image, or what builds the wheel")
    print(*known[parser.parse_args().list], sep="\n")
