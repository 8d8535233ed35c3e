"""What a round costs without us: Flower's clients that echo the prompts, and the bare training."""

import time
from statistics import median

import torch

from fedprompt.client.learners.base import Received, new_learner, to_arrays
from fedprompt.client.model import store
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.model.frozen_cache import FrozenCache
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.training import train
from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import given_values, resolve
from fedprompt.common.wire.messages import to_record
from fedprompt.simulation.preparation import plan_new
from fedprompt.simulation.runtime import engine

# isort: split
# Flower reads its switches on import, and importing fedprompt has set them.
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation


def measure(settings, folder, clock):
    """Seconds a round: training on one worker, their number, and echoes on Flower's engine."""
    plan = plan_new(resolve(given_values(None, settings)), Observer())
    study, sites = plan.info.study, len(plan.sites)
    encoder = ImageEncoder(
        Backbone.load(study.backbone), FrozenCache(store.frozen_folder(), 10**10)
    )
    learner = new_learner(study, encoder, plan.info.codebook)
    with engine.ray_for(study, sites, folder / "engine.log") as resources:
        echoes = echo_rounds(to_arrays(learner.first_prompts()), sites, resources, clock)
    torch.set_num_threads(resources.threads)
    bare_training(learner, plan.sites, clock)  # The first pass decodes the images.
    return bare_training(learner, plan.sites, clock), resources.workers, echoes


def bare_training(learner, sites, clock):
    count = len(learner.study.classes)
    received = Received(learner.first_prompts(), [2] * count, 1, {"prior": [1 / count] * count})
    start = clock()
    for name, parts in sites.items():
        train(learner, learner.begin(None, received), received, parts["train"], name)
    return clock() - start


def echo_rounds(payload, sites, resources, clock):
    server, client, seconds = ServerApp(), ClientApp(), []
    client.train()(lambda message, context: Message(message.content, reply_to=message))

    @server.main()
    def main(grid, context):
        while len(nodes := list(grid.get_node_ids())) < sites:
            time.sleep(0.1)
        for _ in range(3):
            start = clock()
            messages = [Message(RecordDict({"a": to_record(payload)}), n, "train") for n in nodes]
            if sum(reply.has_content() for reply in grid.send_and_receive(messages)) != sites:
                raise RuntimeError("an empty client failed")
            seconds.append(clock() - start)

    claim = {"num_cpus": resources.threads, "num_gpus": resources.gpu_share}
    run_simulation(server, client, sites, backend_config={"client_resources": claim})
    return median(seconds[1:])
