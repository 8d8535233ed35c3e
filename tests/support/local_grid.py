"""Runs the real ServerApp and ClientApp in this process, sparing a test Ray's start-up."""

import itertools
import random

from fedprompt.simulation.runtime.grid import context, give_messages_an_identity


class LocalGrid:
    """As on Flower, node ids are arbitrary and replies come in any order."""

    def __init__(self, client, sites, seed=0):
        give_messages_an_identity()
        self.client = client
        self.random = random.Random(seed)
        self.partitions = dict(zip(self.random.sample(range(2, 10**6), sites), itertools.count()))
        self.offline = set()
        self.traffic = []
        self.tamper = lambda partition, request, reply: reply
        self._replies = {}
        self._ids = itertools.count()

    def get_node_ids(self):
        return [node for node, number in self.partitions.items() if number not in self.offline]

    def push_messages(self, messages):
        ids = []
        for message in messages:
            ids.append(str(next(self._ids)))
            message.metadata.__dict__["_message_id"] = ids[-1]
            node = message.metadata.dst_node_id
            reply = self.client(message, context(node, self.partitions[node]))
            self._replies[ids[-1]] = self.tamper(self.partitions[node], message, reply)
            self.traffic.append((self.partitions[node], message, self._replies[ids[-1]]))
        return ids

    def pull_messages(self, ids):
        return [self._replies.pop(each) for each in self.random.sample(ids, len(ids))]
