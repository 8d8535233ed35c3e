"""A coordinator and its sites as real processes on loopback, each site behind a relay."""

import os
import subprocess
import sys
from contextlib import contextmanager

import psutil

from commands import FEDPROMPT, is_gone, wait_until
from fedprompt import api
from fedprompt.common.wire.kits import LOOPBACK
from ports import free_port
from relay import Relay

SMALL = {"max_train_images": 32, "max_evaluation_images": 16}


class Services:
    def __init__(self, folder, sites=2, relayed=True, leads=()):
        self.folder, self.kit, self.runs = folder, folder / "kits/server", folder / "runs"
        partition = {"clients": sites, **SMALL}
        self.sites = api.partition(
            out=folder / "data", demo=True, settings={"partition": partition}
        )
        self.processes, self.relays, port = {}, {}, free_port()
        api.provision(folder / "kits", hosts=[LOOPBACK], port=port, sites=self.sites, leads=leads)
        for site in self.sites if relayed else ():
            self.relays[site], manifest = Relay(port), folder / "kits" / site / "kit.json"
            text = manifest.read_text()
            manifest.write_text(text.replace(f": {port}", f": {self.relays[site].port}"))
        self.classes = sorted({p.name for p in folder.glob("data/*/*/*") if p.is_dir()})

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for name in list(self.processes):
            self.kill(name)
        for relay in self.relays.values():
            relay.close()

    def state(self, site):
        return self.folder / "state" / site

    def start(self, name, patch="", *flags, **environment):
        """`patch` is Python to run in the process before its command."""
        if name == "server":
            arguments = ["server", self.kit, "--runs", self.runs, "--metrics-port=0"]
        else:
            arguments = ["site", self.folder / "kits" / name, "--data", self.folder / "data" / name]
            arguments += ["--state", self.state(name), "--set=compute.threads=1"]
        code = f"from fedprompt.cli.main import main\n{patch}\nmain()"
        program = [sys.executable, "-P", "-c", code] if patch else [FEDPROMPT]
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = psutil.Popen(
                [*program, *arguments, *flags],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | environment,
            )

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def family(self, name):
        return [self.processes[name], *self.processes[name].children(recursive=True)]

    def worker(self):
        """The coordinator's working process."""
        wait_until(lambda: api.status(kit=self.kit)["running"] and self.family("server")[1:])
        return self.family("server")[1]

    def kill(self, name):
        family = self.family(name) if self.processes[name].poll() is None else []
        for process in family:
            process.kill()
        self.processes.pop(name).wait()
        wait_until(lambda: all(map(is_gone, family)), 20)

    @contextmanager
    def full_disk(self, name):
        """Meanwhile the kernel refuses the process every write to a file, its log included."""
        process = self.processes[name]
        usual = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (0, usual[1]))
        try:
            yield
        finally:
            process.rlimit(psutil.RLIMIT_FSIZE, usual)

    def submit(self, name, wait=False, **settings):
        study = {"name": name, "classes": self.classes, "backbone.model": "tiny"}
        study |= {"min_sites": len(self.sites)} | settings
        return api.submit(kit=self.kit, settings=study, wait=wait)

    def progress(self, name):
        return api.status(kit=self.kit)["studies"][name]
