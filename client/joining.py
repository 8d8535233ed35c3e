"""What a site gains by joining `oneshot`: it scores a model of the others, and one of its own."""

from functools import partial

import numpy as np

from fedprompt.client import inference, summing
from fedprompt.client.gate import disclosure
from fedprompt.client.gate.admission import Admitted
from fedprompt.client.site import SiteError, failing_as
from fedprompt.common.files.storage import Arrays
from fedprompt.common.statistics import fixed_point
from fedprompt.common.statistics.discriminant import ClassMeans
from fedprompt.common.statistics.feature_sums import sent_shapes
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.wire.messages import Failure, JoiningReply, JoiningRequest


def gains(
    admitted: Admitted, request: JoiningRequest, arrays: Arrays
) -> tuple[JoiningReply, Arrays]:
    """Both models are solved for here and dropped. Only their scores leave."""
    site, learner, study = admitted.site, admitted.learner, request.study
    shapes = sent_shapes("moments", learner.task.groups, learner.summed_width)
    if not study.leaves_one_out or {name: each.shape for name, each in arrays.items()} != shapes:
        raise SiteError(Failure.BAD_REQUEST) from ValueError("these are not this study's totals")
    with failing_as(Failure.BAD_REQUEST):
        weights = np.array(request.class_weights, np.float32).reshape(learner.task.groups)
    advanced = partial(site.observer.advanced, "leaving the site out")
    samples = disclosure.summable(admitted.parts["train"], study, site.policy)
    given = learner.tensors({"class_weights": weights})
    own = summing.summed("moments", learner, samples, given, advanced)
    others = {name: fixed_point.decode(arrays[name]) - value for name, value in own.items()}

    def solved(sums: dict[str, Real]) -> Arrays:
        classes = ClassMeans.of(sums["counts"], sums["sums"])
        rest = (weights.astype(float), [request.shrinkage], learner.summed_widths)
        found = classes.solved(learner.task, sums["gram"], *rest)
        return {"weights": found[0][0].astype("f"), "bias": found[1][0].astype("f")}

    models = [learner.tensors(solved(sums)) for sums in (others, own)]
    classifiers = [learner.classifier(model, study.classes) for model in models]
    found = inference.confusions(
        learner, classifiers, admitted.parts["test"], study.classes, advanced
    )
    without, alone = (disclosure.headline(each, learner.task, site.policy) for each in found)
    return JoiningReply(without=without, alone=alone), {}
