"""Real sites, each with its own files, policy and state, and a coordinator, all in this process."""

import csv
import hashlib
import threading
from functools import cache

import numpy as np
from cryptography.hazmat.primitives.asymmetric import ec

from fedprompt.client.app import client_app
from fedprompt.client.deployment.resources import SiteResources
from fedprompt.client.gate.audit_log import AuditLog
from fedprompt.client.gate.policy import Policy
from fedprompt.client.site import Site
from fedprompt.common.observer import Observer
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.settings.loading import flatten
from fedprompt.common.settings.rules import drop_unused
from fedprompt.common.settings.study import ComputeSettings
from fedprompt.common.wire.kits import ssh_text
from fedprompt.server.app import server_app
from fedprompt.server.run_folder import RunFolder
from fedprompt.server.run_info import new_info
from local_grid import LocalGrid
from pictures import COLOURS, picture
from studies import study


def write_patients(folder, counts, seed, columns=lambda number: {}):
    """One image a patient, numbered from 5000. `counts` is by class."""
    folder.mkdir(parents=True)
    random, rows = np.random.default_rng(seed), []
    for label, count in counts.items():
        for _ in range(count):
            number = 5000 + len(rows)
            picture(COLOURS[label], random).save(folder / f"{number}.png")
            row = {"image": f"{number}.png", "label": label, "patient_id": number}
            rows.append(row | columns(number))
    with (folder / "labels.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return folder / "labels.csv"


class Hospital:
    def __init__(self, name, data, state, own=None, **rules):
        """`own` are the site's own data settings, such as its shares."""
        self.own = own or {}
        self.name, self.data, self.state, self.policy = name, data, state, Policy(**rules)
        self.key = ec.generate_private_key(ec.SECP256R1())

    def started(self):
        self.state.mkdir(parents=True, exist_ok=True)
        data, compute = (
            DataSettings(path=str(self.data), **self.own),
            ComputeSettings(precision="fp32"),
        )
        resources = SiteResources(data, self.state, (), compute, Observer())
        return Site(
            self.name,
            self.state,
            resources.parts_for,
            resources.encoder_for,
            keeps_models=True,
            forget_data=resources.data.forget,
            keep_cohort=resources.data.keep_cohort,
            made_model=resources.data.made_model,
            inventory_for=resources.inventory_for,
            policy=self.policy,
            audit=AuditLog(self.state),
            signing_key=lambda: self.key,
        )


class Study:
    """`run` starts the hospitals anew, and goes on where the study stood."""

    def __init__(self, out, hospitals, method, settings=None):
        self.hospitals, self.folder = hospitals, RunFolder(out)
        values = flatten({"name": out.name, "rounds": 1} | (settings or {}))
        chosen = study(method, drop_unused(values, method))
        info = new_info(chosen, [])
        info = info.model_copy(update={"id": hashlib.md5(out.name.encode()).hexdigest()})
        if chosen.secure_aggregation:
            roster = {each.name: ssh_text(each.key.public_key()) for each in hospitals}
            info = info.model_copy(update={"roster": roster})
        out.mkdir(parents=True)
        self.folder.write_info(info)

    def run(self, tamper=None):
        site = cache(lambda number: self.hospitals[number].started())
        app = client_app(lambda context: site(context.node_config["partition-id"]))
        self.grid = LocalGrid(app, len(self.hospitals))
        self.grid.tamper = tamper or self.grid.tamper
        self.grid.serve(server_app(self.folder, Observer(), threading.Event()))
        return self

    def replies(self):
        """Of all sites: the body as it was sent, and each tensor's bytes."""
        return [
            (reply.content["body"]["json"], {k: v.data for k, v in reply.content["arrays"].items()})
            for _, _, reply in self.grid.traffic
        ]


def write_cases(folder, counts, seed, images=lambda number: 1 + number % 4):
    """A table of patients, numbered from P0, each with several images. `counts` is by class."""
    folder.mkdir(parents=True)
    random, rows = np.random.default_rng(seed), ["patient,label"]
    for number, label in enumerate(label for label, n in counts.items() for _ in range(n)):
        rows.append(f"P{number},{label}")
        for index in range(images(number)):
            picture(COLOURS[label], random).save(folder / f"P{number}_{index}.png")
    (folder / "patients.csv").write_text("\n".join(rows))
    return folder / "patients.csv"
