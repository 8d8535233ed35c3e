"""The ClientApp for `flwr run`, called as a SuperNode calls it."""

import pytest
from flwr.app import Message

from fedprompt.api import flower
from fedprompt.common.queries.greeting import Hello, HelloQuery
from fedprompt.common.wire.messages import pack, unpack
from fedprompt.common.wire.transport import node_context, set_task_identity
from fedprompt.strategies.screening import RefusedError, open_reply
from studies import study


def greet(node_config):
    set_task_identity()
    context = node_context(5)
    context.node_config.update(node_config)
    request = HelloQuery(study_id="a" * 32, study=study("promptfl"))
    return flower.client(Message(pack(request), 5, "query"), context)


def test_a_supernode_answers_by_its_own_policy_and_keeps_it(pictures, tmp_path):
    own = {"name": "north", "data.path": str(pictures), "state": str(tmp_path / "state")}
    assert unpack(greet(own).content, Hello)[0].site == "north"
    (tmp_path / "policy.toml").write_text('methods = ["fedmap"]\n')
    for config in (own | {"policy": str(tmp_path / "policy.toml")}, own):
        with pytest.raises(RefusedError, match="methods"):
            open_reply(greet(config), Hello)


@pytest.mark.parametrize("config", [{}, {"name": "north", "data.path": "/no/jane-doe"}])
def test_a_supernode_that_cannot_start_sends_only_a_code(config, tmp_path):
    reply = greet(config | {"state": str(tmp_path / "state")})
    assert reply.content["body"]["json"] == '{"failure":"site-error"}'
