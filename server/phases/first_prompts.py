"""The model before any training, which a site derives from the seed."""

from fedprompt.server.phases.scoring import validate
from fedprompt.server.session import Session


def run(session: Session) -> None:
    if session.completed is None:
        session.strategy.model = session.handshake.first_prompts()
        session.strategy.end_round(0, validate(session, 0, ["global"]))
        session.commit(0)
