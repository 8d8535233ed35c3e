"""Edits the records of a real run into those of a larger or a more troubled one."""

import json
import shutil

import numpy as np

from fedprompt.common.tasks.scores import HEADLINE, Confusion
from fedprompt.common.tasks.single_label import SingleLabel
from fedprompt.server.run_folder import RunFolder

HOSTILE = ("=SUM(A1)", '<script>"</script><u>', "$5 or $\\frac{", "黒色腫\n{{ 7 * 7 }}\x1b.")


def edited(source, target, change):
    """`change(study, rounds, summary)` works in place on a copy of the run's records."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("sites"))
    info, summary = (json.loads((target / f).read_text()) for f in ("run.json", "summary.json"))
    rounds = RunFolder(target).rounds()
    change(info["study"], rounds, summary)
    (target / "run.json").write_text(json.dumps(info))
    (target / "summary.json").write_text(json.dumps(summary))
    (target / "rounds.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in rounds))
    return target


def troubled(study, rounds, summary):
    """Under privacy. site-1 is clipped, 2 sends no counts, 3 diverges, 4 falls silent."""
    study["privacy"]["epsilon"] = 2
    for record in rounds:
        record |= {"epsilon": 0.5 * record["round"], "clipped": ["site-1"], "loss": None}
        record |= {"not_admitted": {"east": "declined:max_epsilon"}, "absent": ["west"]}
        record["validation"]["without_counts"] = ["site-2"]
        for site in record["sites"].values():
            site |= {"epsilon": 0.25 * record["round"], "loss": None, "examples": None}
            site.pop("diagnostics", None)
        if study["method"] == "fedmap":
            record["method"] = dict.fromkeys(record["method"])
    for record in rounds[-2:]:
        record |= {"refused": {"site-3": "not-finite", "site-4": "no-reply"}, "accepted": 2}
        record["sites"] |= {name: {"epsilon": 0.25} for name in record["refused"]}
    summary |= {"epsilon": rounds[-1]["epsilon"], "delta": 1e-5, "clipped_updates": len(rounds)}
    summary |= {"declined": {"east": "max_epsilon"}, "without_counts": ["site-2"]}
    summary |= {"train_counts": None, "missing": {"site-4": "no-reply"}}
    summary["sites"]["site-4"] = {"train_images": None}
    summary["sites"]["site-2"]["train_images"] = None
    for kind in ("global", "personal"):
        summary["sites"]["site-2"][kind]["images"] = None


def renamed(study, rounds, summary):
    """Sites and classes get awkward names, and every path the name of a patient."""
    text = json.dumps([study, rounds, summary])
    for old_names in (study["classes"], summary["sites"]):
        for old, new in zip(old_names, HOSTILE, strict=True):
            text = text.replace(json.dumps(old), json.dumps(new))
    changed = json.loads(text)
    study |= changed[0]
    rounds[:] = changed[1]
    summary |= changed[2]
    study["data"]["path"] = "/home/Quillfeather/scans"
    study["backbone"]["model"] = "local-dir:/home/Quillfeather/clip"


def without_any_counts(study, rounds, summary):
    nothing = SingleLabel(study["classes"]).scores(Confusion([]))
    withheld = {"without_counts": sorted(summary["sites"])}
    for record in rounds:
        record["validation"] |= nothing | withheld | {"personal": nothing}
    nothing = nothing | {"confusion": []}
    summary |= nothing | withheld | {"personal": nothing, "zero_shot": nothing}


def with_counts_in_round_2(study, rounds, summary):
    """One site's counts happen to be large enough in one round, and on the test images."""
    without_any_counts(study, rounds, summary)
    cells = [(0, 0, 5), (1, 1, 5)]
    scores = SingleLabel(study["classes"]).scores(Confusion(cells))
    for pooled in (rounds[1]["validation"], summary):
        pooled |= scores | {"without_counts": pooled["without_counts"][1:]}
    summary["confusion"] = cells


def enlarged(site_count, class_count, round_count):
    """Seeded answers of a model that gets better, scored by the product's own definitions."""
    random = np.random.default_rng(0)
    sites = [f"site-{number}" for number in range(1, site_count + 1)]
    classes = [f"finding {number}" for number in range(1, class_count + 1)]
    prior = 1 / np.arange(3, class_count + 3)
    train_counts = (prior / prior.sum() * 60 * site_count).astype(int).tolist()
    ease = random.uniform(0.5, 1, class_count)

    def scored(names, skills):
        pooled, own = {}, {name: {} for name in names}
        for kind, skill in skills.items():
            parts = []
            for name in names:
                truth = random.choice(class_count, 24, p=prior / prior.sum())
                near = (truth + random.integers(1, 6, 24)) % class_count
                guesses = np.where(random.random(24) < skill * ease[truth], truth, near)
                parts.append(Confusion.of(truth.tolist(), guesses.tolist()))
                scores = SingleLabel(classes).scores(parts[-1])
                own[name][kind] = {key: scores[key] for key in ("images", *HEADLINE)}
            counts = Confusion.total(parts)
            pooled[kind] = SingleLabel(classes).scores(counts, train_counts)
            pooled[kind]["confusion"] = counts.cells
        return pooled.pop("global") | pooled, own

    def change(study, rounds, summary):
        study |= {"classes": classes, "rounds": round_count}
        last, rounds[:] = rounds[-1], []
        for number in range(1, round_count + 1):
            skill = 0.9 * number / (number + 3)
            pooled, own = scored(sites[:20], {"global": skill, "personal": skill + 0.1})
            entries = {name: {"examples": 60, "loss": 3 / number} for name in sites[:-1]}
            for name, scores in own.items():
                entries[name]["validation"] = scores
            rounds.append(last | {"round": number, "loss": 3 / number, "sites": entries})
            rounds[-1] |= {"invited": site_count, "accepted": site_count - 1}
            rounds[-1] |= {"refused": {sites[-1]: "no-reply"}}
            rounds[-1]["validation"] = pooled | {"missing": {}}
        for numbers in last["method"].get("clusters", {}).values():
            numbers |= zip(sites, random.integers(0, 4, site_count).tolist(), strict=True)
        pooled, own = scored(sites, {"global": skill, "personal": skill + 0.1, "zero_shot": 0.2})
        summary |= pooled | {"classes": classes, "train_counts": train_counts}
        summary["sites"] = {name: {"train_images": 60} | own[name] for name in sites}
        summary["rounds_completed"] = round_count

    return change
