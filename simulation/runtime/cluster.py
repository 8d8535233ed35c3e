"""Checks the nodes of a Ray cluster that somebody else has started, and finds what is free."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedprompt.client.model.device import Device
from fedprompt.common.errors import InputError, listing
from fedprompt.common.methods import registry
from fedprompt.common.settings.study import ComputeSettings, Study
from fedprompt.simulation.runtime.heartbeat import PATIENCE_SECONDS
from fedprompt.simulation.runtime.resources import Machine, Resources, resources_for


class NodeRequirements(NamedTuple):
    """What every node must have, since any worker may run any site."""

    paths: Sequence[Path] = ()
    methods: Sequence[str] = ()


def plan_resources(study: Study, sites: int, needs: NodeRequirements) -> Resources:
    """As many workers as can start now. Where some nodes have GPUs, only those are used."""
    compute, free = study.compute, available_resources_per_node()
    cluster = f"the Ray cluster at {compute.ray_address}"
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
    if not nodes:
        raise InputError(f"No node of {cluster} has a CPU.")
    with_gpus = [node for node in nodes if compute.device != "cpu" and node["Resources"].get("GPU")]
    machines, idle = [], []
    for node in with_gpus or nodes:
        cores, gpus = (int(free.get(node["NodeID"], {}).get(kind, 0)) for kind in ("CPU", "GPU"))
        if with_gpus and not (cores and gpus):
            continue
        gpus = gpus if with_gpus else 0
        idle.append(replace(_inspect_node(node, compute, gpus, needs), cores=cores, gpus=gpus))
        # On a processor the threads change the result, so they must not follow the cluster's load.
        machines.append(replace(idle[-1], cores=cores if gpus else int(node["Resources"]["CPU"])))
    if not machines:
        raise InputError(
            f"No node of {cluster} has a whole GPU and a core free. Wait for the other jobs, or "
            "set compute.device=cpu."
        )
    wanted = resources_for(study, sites, machines)
    if fitting := wanted.limited_to(idle):
        return fitting
    raise InputError(
        f"A worker needs {wanted.threads} cores (compute.threads), and no node of {cluster} has "
        "as many free."
    )


def _inspect_node(
    node: Any, compute: ComputeSettings, gpus: int, needs: NodeRequirements
) -> Machine:
    """The node must have fedprompt and a device that works, and meet the `needs`."""
    name = node["NodeManagerHostname"]
    inspect = ray.remote(_inspect_here).options(
        num_cpus=0,
        num_gpus=0.001 if gpus else 0,
        scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False),
    )
    own = compute.model_copy(update={"device": "cuda"}) if gpus else compute
    try:
        machine, missing = ray.get(inspect.remote(own, needs), timeout=PATIENCE_SECONDS)
    except GetTimeoutError as error:
        raise InputError(f"The Ray node {name} does not answer, or is busy.") from error
    except RayError as error:
        if isinstance(cause := getattr(error, "cause", None), InputError):
            raise InputError(f"On the Ray node {name}: {cause}") from error
        raise InputError(
            f"The Ray node {name} cannot run fedprompt. Install the same version there."
        ) from error
    if missing:
        raise InputError(
            f"The Ray node {name} does not see {listing(missing)}. Every node needs the run "
            "folder, the data and FEDPROMPT_HOME under the same paths as here."
        )
    return machine


def _inspect_here(compute: ComputeSettings, needs: NodeRequirements) -> tuple[Machine, list[str]]:
    for name in needs.methods:
        registry.method(name)
    Device.choose(compute).test()
    return Machine.here(compute), [str(path) for path in needs.paths if not path.exists()]
