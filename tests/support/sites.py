"""One site behind its ClientApp, spoken to as a coordinator would."""

import random

from flwr.app import Message

from fedprompt.client.app import client_app
from fedprompt.client.gate.audit_log import AuditLog
from fedprompt.client.gate.policy import Policy
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.privacy import randomness
from fedprompt.client.site import Site
from fedprompt.common.language.codebook import Codebook
from fedprompt.common.queries.evaluation import EvaluateQuery, EvaluateReply
from fedprompt.common.queries.greeting import Hello, HelloQuery, KeyQuery, KeyReply
from fedprompt.common.queries.sums import SumQuery, SumReply
from fedprompt.common.queries.training import TrainQuery, TrainReply
from fedprompt.common.wire.messages import pack
from fedprompt.common.wire.transport import node_context, set_task_identity
from fedprompt.strategies.screening import RefusedError, open_reply
from learning import make_learner

VECTORS = {"prior": [0.25] * 4, "text": [0.0, 1, 2, 3, 4], "visual": [4.0, 3, 2, 1, 0]}


class Visit:
    """Each call starts the site anew on its folder, and gives (reply, tensors) or a reason."""

    def __init__(self, backbone, folder, samples, study, study_id="a", **rules):
        self.backbone, self.folder, self.samples = backbone, folder, samples
        self.study, self.study_id, self.policy = study, study_id * 32, Policy(**rules)
        self.name, self.key, self.context = "north", None, node_context(5)
        # For a masked study: its roster, and an attempt.
        self.masked = {}

    def prompts(self, shift=0):
        first = make_learner(self.backbone, self.study).first_prompts()
        return {name: (value + shift).numpy() for name, value in first.items()}

    def hello(self):
        return self._ask(HelloQuery(**self._heading()), {}, "query", Hello)

    def offer(self, attempt):
        return self._ask(KeyQuery(**self._heading(), attempt=attempt), {}, "query", KeyReply)

    def sums(self, kind, arrays=None):
        return self._ask(SumQuery(**self._heading(), kind=kind), arrays, "query", SumReply)

    def train(self, number=1, base=0, shift=0):
        request = TrainQuery(**self._heading(), round=number, base_round=base, vectors=VECTORS)
        return self._ask(request, self.prompts(shift), "train", TrainReply)

    def evaluate(self, part="test"):
        question = {"part": part, "models": ("global",)}
        request = EvaluateQuery(**self._heading(), round=1, base_round=0, **question)
        return self._ask(request, self.prompts(), "evaluate", EvaluateReply)

    def send(self, content, message_type, expected):
        set_task_identity()
        site = Site(
            self.name,
            self.folder,
            lambda _: dict.fromkeys(("train", "validation", "test"), self.samples),
            lambda _: ImageEncoder(self.backbone),
            policy=self.policy,
            audit=AuditLog(self.folder),
            signing_key=lambda: self.key,
        )
        reply = client_app(lambda _: site)(Message(content, 5, message_type), self.context)
        try:
            return open_reply(reply, expected, "masking" in self.masked)
        except RefusedError as error:
            return error.reason

    def _heading(self):
        codebook = Codebook.from_templates(self.study.classes)
        return {"study_id": self.study_id, "study": self.study, "codebook": codebook} | self.masked

    def _ask(self, request, arrays, message_type, expected):
        return self.send(pack(request, arrays), message_type, expected)


def keep_sizes_exact(monkeypatch):
    gaussian = randomness.gaussian
    monkeypatch.setattr(
        randomness, "gaussian", lambda scale, *shape: gaussian(scale, *shape) * (shape != (1,))
    )


def seed_the_noise(monkeypatch):
    monkeypatch.setattr(randomness, "urandom", random.Random(0).randbytes)
