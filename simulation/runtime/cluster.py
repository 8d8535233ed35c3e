"""Checks the nodes of a Ray cluster that somebody else has started, and finds what is free."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedprompt.common.errors import InputError
from fedprompt.common.settings.study import ComputeSettings, Study
from fedprompt.simulation.runtime import heartbeat
from fedprompt.simulation.runtime.nodes import NodeRequirements, alive, explain, inspect_here, name
from fedprompt.simulation.runtime.resources import Machine, Resources, resources_for


def plan_resources(study: Study, sites: int, needs: NodeRequirements) -> Resources:
    """As many workers as can start now. Where some nodes have GPUs, only those are used."""
    compute, free = study.compute, available_resources_per_node()
    cluster = f"the Ray cluster at {compute.ray_address}"
    nodes = [node for node in alive() if node["Resources"].get("CPU", 0) >= 1]
    if not nodes:
        raise InputError(f"No node of {cluster} has a CPU.")
    with_gpus = [node for node in nodes if compute.device != "cpu" and node["Resources"].get("GPU")]
    machines, idle, silent = [], [], []
    for node in with_gpus or nodes:
        cores, gpus = (int(free.get(node["NodeID"], {}).get(kind, 0)) for kind in ("CPU", "GPU"))
        if with_gpus and not (cores and gpus):
            continue
        gpus = gpus if with_gpus else 0
        if (machine := _inspect_node(node, compute, gpus, needs)) is None:
            silent.append(name(node))
            continue
        idle.append(replace(machine, cores=cores, gpus=gpus))
        # On a processor the threads change the result, so they must not follow the cluster's load.
        machines.append(replace(idle[-1], cores=cores if gpus else int(node["Resources"]["CPU"])))
    if silent and not machines:
        raise InputError(f"The Ray node {silent[0]} does not answer, and {cluster} has no other.")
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


def all_nodes_see(path: Path) -> bool:
    """A node that has just left counts as one that does."""
    look = ray.remote(lambda: path.exists())
    asked = [look.options(num_cpus=0, scheduling_strategy=_on(node)).remote() for node in alive()]
    return all(_answer(task) is not False for task in asked)


def _inspect_node(
    node: Any, compute: ComputeSettings, gpus: int, needs: NodeRequirements
) -> Machine | None:
    """The node must have fedprompt and a device that works, and meet the `needs`."""
    inspect = ray.remote(inspect_here).options(
        num_cpus=0, num_gpus=0.001 if gpus else 0, scheduling_strategy=_on(node)
    )
    own = compute.model_copy(update={"device": "cuda"}) if gpus else compute
    try:
        machine: Machine | None = _answer(inspect.remote(own, needs))
    except RayTaskError as error:
        raise InputError(f"On the Ray node {name(node)}: {explain(error)}") from error
    return machine


def _on(node: Any) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)


def _answer(task: Any) -> Any:
    """`None` from a node that is gone. Ray lists one as alive for some time after that."""
    try:
        return ray.get(task, timeout=heartbeat.PATIENCE_SECONDS)
    except RayTaskError:
        raise
    except RayError:
        return None
