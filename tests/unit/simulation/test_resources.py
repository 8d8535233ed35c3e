import numpy as np
import pytest
from ray.exceptions import AuthenticationError

from families import VITS
from fedprompt.common.errors import InputError
from fedprompt.simulation.runtime import cluster, engine, resources
from fedprompt.simulation.runtime.resources import Machine, Resources, resources_for
from models import load, write_clip
from studies import study

GB = 10**9
FULL = {"backbone.prompt_mode": "full"}


@pytest.mark.parametrize(
    ("settings", "machines", "expected"),
    [
        ({}, [Machine(16, 64 * GB)], Resources(16, 1)),
        (FULL, [Machine(16, 24 * GB)], Resources(4, 4)),
        (FULL | {"compute.step_gb": 0.1}, [Machine(16, 24 * GB)], Resources(16, 1)),
        (FULL, [Machine(16, GB)], Resources(1, 16)),
        ({"site_fraction": 0.02}, [Machine(16, 64 * GB)], Resources(2, 8)),
        ({"compute.workers": 3}, [Machine(16, 64 * GB)], Resources(3, 1)),
        (FULL, [Machine(16, 128 * GB, 2, 12 * GB)], Resources(4, 4, 2)),
        (FULL, [Machine(16, 24 * GB), Machine(8, 64 * GB)], Resources(12, 4)),
        ({}, [Machine(64, 99 * GB), Machine(4, 99 * GB, 1, 80 * GB)], Resources(4, 1, 1)),
    ],
)
def test_workers_fit_the_cores_the_memory_and_the_gpus(settings, machines, expected):
    assert resources_for(study("fedmap", settings), 100, machines) == expected


@pytest.mark.parametrize("write", [write_clip, VITS["siglip2"], VITS["virchow"]])
def test_a_towers_size_is_read_from_its_weights(tmp_path, write):
    tower = load(write(tmp_path), image_size=48).image
    found = resources._Tower.read(tmp_path, 48)
    assert found == resources._Tower(tower.patches, tower.width, tower.layers)


def test_more_tokens_leave_room_for_fewer_workers():
    def workers(side):
        settings = {"backbone.model": "ViT-B-16:openai", "backbone.image_size": side}
        settings["backbone.prompt_mode"] = "read-only"
        return resources_for(study("vpt", settings), 100, [Machine(16, 24 * GB)]).workers

    assert workers(112) == workers(224) == 16 > workers(448) > workers(896)


@pytest.mark.parametrize("error", [AuthenticationError, ConnectionError])
def test_a_cluster_that_wants_a_token_says_so(tmp_path, monkeypatch, error):
    def refuse(*_, **__):
        raise error("refused")

    monkeypatch.setattr(engine, "require_listening", lambda address: "127.0.0.1")
    monkeypatch.setattr(engine.ray, "init", refuse)
    chosen = study("fedmap", {"compute.ray_address": "127.0.0.1:1"})
    with (
        pytest.raises(InputError, match="RAY_AUTH_TOKEN"),
        engine.ray_for(chosen, 2, tmp_path / "log"),
    ):
        pass


@pytest.mark.parametrize(("workers", "gpus", "share"), [(3, 1, 0.333), (3, 2, 0.5), (3, 0, 0)])
def test_workers_share_the_gpus(workers, gpus, share):
    assert Resources(workers, 1, gpus).gpu_share == share


V1_CPU = {"cpu,cpuacct/cpu.cfs_quota_us": 50000, "cpu,cpuacct/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("own", "files", "is_limited"),
    [
        ("0::/", {"cpu.max": "50000 100000", "memory.max": GB}, True),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, False),
        (
            "0::/slurm/job:1/step",
            {
                "slurm/cpu.max": "100000 100000",
                "slurm/job:1/memory.max": GB,
                "slurm/job:1/step/memory.max": 2 * GB,
                "slurm/other/memory.max": 1,
            },
            True,
        ),
        ("4:memory:/job\n1:cpu,cpuacct:/", V1_CPU | {"memory/job/memory.limit_in_bytes": GB}, True),
        # A container sees its own group at the top.
        ("4:memory:/a/b\n1:cpu,cpuacct:/a/b", V1_CPU | {"memory/memory.limit_in_bytes": GB}, True),
        ("1:cpu,cpuacct:/", V1_CPU | {"cpu,cpuacct/cpu.cfs_quota_us": -1}, False),
    ],
)
def test_a_cgroups_limits_count(tmp_path, monkeypatch, own, files, is_limited):
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    compute = study("fedmap", {"compute.device": "cpu"}).compute
    whole = Machine.here(compute)
    for name, content in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert Machine.here(compute) == (Machine(1, GB) if is_limited else whole)


def test_a_public_sets_memory_counts(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDPROMPT_HOME", str(tmp_path))
    (tmp_path / "data").mkdir()
    path = tmp_path / "data/bloodmnist_64.npz"
    np.savez_compressed(path, train_images=np.zeros(10**6, np.uint8))
    for data in (str(path), "public:BloodMNIST-64", f"public:bloodmnist_64:{path.parent}"):
        assert resources._held_data_bytes(data) == pytest.approx(10**6, rel=0.01)
    assert resources._held_data_bytes("public:cifar10") > 60_000 * 32 * 32 * 3


@pytest.mark.parametrize(
    ("settings", "nodes", "expected"),
    [
        # For each node: its cores and GPUs, and how many of each are free.
        (FULL, [(16, 4, 16, 4)], Resources(8, 2, 4)),
        (FULL, [(16, 4, 8, 1.5)], Resources(2, 4, 1)),
        (FULL, [(16, 4, 16, 0), (16, 4, 16, 1), (64, 0, 64, 0)], Resources(2, 8, 1)),
        ({}, [(8, 1, 8, 1), (8, 1, 1, 1)], Resources(3, 1, 2)),
        (FULL, [(16, 4, 16, 0.5)], "a whole GPU"),
        ({"compute.device": "cpu"}, [(16, 4, 5, 0)], Resources(5, 1)),
        ({"compute.threads": 4}, [(8, 0, 7, 0), (8, 0, 3, 0)], Resources(1, 4)),
        ({"compute.threads": 4}, [(8, 0, 3, 0), (8, 0, 3, 0)], "needs 4 cores"),
    ],
)
def test_a_shared_cluster_gives_what_is_free(monkeypatch, settings, nodes, expected):
    listed = [
        {"NodeID": number, "Alive": True, "Resources": {"CPU": cores, "GPU": gpus}}
        for number, (cores, gpus, _, _) in enumerate(nodes)
    ]
    free = {number: {"CPU": node[2], "GPU": node[3]} for number, node in enumerate(nodes)}
    monkeypatch.setattr(cluster.ray, "nodes", lambda: listed)
    monkeypatch.setattr(cluster, "available_resources_per_node", lambda: free)
    monkeypatch.setattr(cluster, "_inspect_node", lambda *_: Machine(99, 999 * GB, 1, 12 * GB))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            cluster.plan_resources(study("fedmap", settings), 100, cluster.NodeRequirements())
    else:
        assert (
            cluster.plan_resources(study("fedmap", settings), 100, cluster.NodeRequirements())
            == expected
        )
