"""One study, as a command for Ray and as a run in this process."""

from fedprompt.common.files.model_file import ModelFile
from studies import Federation


def prompts(run):
    return ModelFile.read(run / "model.safetensors").prompts


def arguments(pictures, out, workers):
    study = ["--method", "fedmgp", "--backbone", "tiny", "--clients", "4", "--rounds", "8"]
    study += ["--set", "compute.threads=1"]
    return ["simulate", "--data", pictures, "--out", out, "--workers", str(workers), *study]


def in_this_process(pictures, out):
    return Federation(out, pictures, "fedmgp", {"rounds": 8}).run().prompts
