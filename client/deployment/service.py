"""`fedprompt site`: checks the site, joins the federation, and answers until it is stopped."""

import os
import threading
from collections.abc import Callable, Collection
from functools import cache, partial

import grpc
from flwr.clientapp import ClientApp

from fedprompt.client.data.images.files import require_outside
from fedprompt.client.deployment.connection import Connection
from fedprompt.client.deployment.health import Health
from fedprompt.client.deployment.presence import Presence, require_not_revoked
from fedprompt.client.deployment.state import SiteState
from fedprompt.client.deployment.watchdog import STANDSTILL, watched
from fedprompt.client.gate.approval import Consent
from fedprompt.client.gate.audit_log import AuditLog
from fedprompt.client.gate.policy import POLICY_NAME, Policy
from fedprompt.client.gate.repair import Records
from fedprompt.common.errors import InputError, RevokedError, first_line
from fedprompt.common.observer import Observer
from fedprompt.common.settings.compute import ComputeSettings
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.wire.kits import SiteKit, read_certificate

_LAST_WORDS_SECONDS = 3


def serve(
    kit: SiteKit,
    data: DataSettings,
    state: SiteState,
    backbones: Collection[str],
    compute: ComputeSettings,
    policy: Policy | None,
    observer: Observer,
    stop: threading.Event,
) -> None:
    require_outside(state.path, data.path)
    with state.locked():
        state.claim(kit, observer)
        health = Health(state.path)
        give_up = partial(_give_up, health, observer, threading.current_thread())
        try:
            _check(kit, observer)
            if health.was_revoked:
                require_not_revoked(kit, state)
            health.has_problem("It is starting, and checks its device, backbones and data.")
            policy = state.policy(policy)
            observer.note(f"Policy ({state.path / POLICY_NAME}): {policy.differences()}.")
            for note in policy.notes():
                observer.note(note)
            records = Records(state.path, policy, observer)
            records.mend()
            with watched(give_up):
                app = _app(kit, data, state, backbones, compute, policy, observer)
            with Presence(kit, state, health, observer, stop) as presence:
                consent = Consent(state.path)
                heard = consent.latest_decision()
                while connection := presence.connection():
                    _answer_one(connection, app, records, observer, give_up)
                    if heard != (heard := consent.latest_decision()):
                        connection.renew()
        except InputError as error:
            health.has_problem(str(error), is_final=True, revoked=isinstance(error, RevokedError))
            raise


def _check(kit: SiteKit, observer: Observer) -> None:
    kit.private_key()
    read_certificate(kit.authority)
    if os.name == "posix" and kit.key.stat().st_mode & 0o077:
        observer.note(f"Other users can read the site's key. Run: chmod 600 {kit.key}")


def _app(
    kit: SiteKit,
    data: DataSettings,
    state: SiteState,
    backbones: Collection[str],
    compute: ComputeSettings,
    policy: Policy,
    observer: Observer,
) -> ClientApp:
    # PyTorch takes seconds to import, so the quick checks come first.
    from fedprompt.client.app import client_app
    from fedprompt.client.deployment.resources import SiteResources
    from fedprompt.client.site import Site

    resources = SiteResources(data, state.path, backbones, compute, observer)
    site = Site(
        kit.name,
        state.path,
        resources.parts_for,
        resources.encoder_for,
        observer,
        keeps_models=True,
        forget_data=resources.forget_data,
        policy=policy,
        audit=AuditLog(state.path),
        signing_key=cache(kit.private_key),
    )
    return client_app(lambda _: site)


def _answer_one(
    connection: Connection,
    app: ClientApp,
    records: Records,
    observer: Observer,
    give_up: Callable[[], None],
) -> None:
    """Whatever goes wrong on the way, the coordinator asks a new connection again."""
    try:
        if message := connection.receive():
            records.mend_if_changed()
            with watched(give_up):
                connection.answer(message, app)
    except InputError:
        raise
    except Exception as error:
        if not isinstance(error, grpc.RpcError) and not connection.lost.is_set():
            observer.note(f"Lost a message: {first_line(error)}.")
        connection.lost.set()


def _give_up(health: Health, observer: Observer, worker: threading.Thread) -> None:
    """A thread cannot be ended, but a process can, for its service manager to start it again."""
    observer.note(STANDSTILL)
    if worker is threading.main_thread():
        # The state folder may be on the lost drive too.
        threading.Timer(_LAST_WORDS_SECONDS, os._exit, [1]).start()
        health.has_problem(STANDSTILL, is_final=True)
