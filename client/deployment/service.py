"""`fedprompt site`: checks the site, joins the federation, and answers until it is stopped."""

import faulthandler
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import grpc
from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedprompt.client.data.loading import fetch_from_pacs
from fedprompt.client.deployment.activity import ActivityRecorder
from fedprompt.client.deployment.state import SiteState
from fedprompt.client.gate.approval import Approvals
from fedprompt.client.gate.audit_log import AuditLog
from fedprompt.client.gate.policy import POLICY_NAME, Policy, read_policy
from fedprompt.client.gate.repair import Records
from fedprompt.client.pacs.copies import keep_in_state
from fedprompt.client.transport.connection import Connection, KeyRefusedError
from fedprompt.client.transport.health import Health
from fedprompt.client.transport.reconnector import Reconnector
from fedprompt.common.errors import InputError, PacsAwayError, RevokedError, first_line
from fedprompt.common.files.user_files import require_outside
from fedprompt.common.observer import Observer
from fedprompt.common.settings.data import LOCAL_KEYS, SHARE_KEYS, DataSettings
from fedprompt.common.settings.loading import backbone_name, given_values, resolve
from fedprompt.common.settings.study import ComputeSettings
from fedprompt.common.wire.kits import SiteKit, read_certificate
from fedprompt.common.wire.messages import Failure, FailureReply, holds, unpack
from fedprompt.common.wire.transport import ReceivedObjects

_DATA_KEYS = [*(f"data.{key}" for key in (*LOCAL_KEYS, "aliases", "case")), *SHARE_KEYS]
_WATCHDOG_SECONDS = 60
# Checks are counted, and not seconds, so that time spent suspended is not held against the work.
_MAX_IDLE_CHECKS = 30
_MIN_SHARE_OF_A_CORE = 0.01
# The fewest checks after which busy work counts as hung: between two batches, and elsewhere.
_BATCH_CHECKS, _STEP_CHECKS = 10, 30
_FROZEN_SECONDS = 1800
_EXIT_SECONDS = 3
_PACS_SECONDS = 30
STALLED = "Its work has stood still for a long time. Check the drive that holds the images."
SPINNING = "Its work was busy for a long time, and got no further."
_FAULTS = {
    Failure.STATE: "It cannot use its state folder. Its disk may be full. See site.log there.",
    Failure.DATA: "It cannot read the study's images. See site.log in its state folder.",
}


@dataclass(frozen=True)
class SiteConfig:
    """What a site chooses for itself. No study can change it."""

    state: SiteState
    data: DataSettings
    compute: ComputeSettings
    backbones: list[str]
    # `None` keeps the policy in the state folder.
    policy: Policy | None

    @classmethod
    def parse(
        cls,
        data: str | Path,
        state: str | Path,
        backbones: Iterable[str],
        policy: str | Path | None,
        settings: Mapping[str, Any],
    ) -> Self:
        values = given_values(None, settings)
        for key in values:
            if not key.startswith("compute.") and key not in _DATA_KEYS:
                raise InputError(
                    f"{key} can be set only by the study. A site sets only compute.* keys, and "
                    f"{', '.join(_DATA_KEYS)}."
                )
        own, folder = resolve(values | given_values(None, {"data.path": data})), Path(state)
        names = [backbone_name(name) for name in backbones]
        rules = None if policy is None else read_policy(policy)
        require_outside(folder.resolve(), own.data.path)
        return cls(
            SiteState(folder.resolve()), keep_in_state(own.data, folder), own.compute, names, rules
        )


def serve(kit: SiteKit, config: SiteConfig, observer: Observer, stop: threading.Event) -> None:
    """Runs the site until `stop` is set. An error that ends it is kept for `status`."""
    state = config.state
    with state.locked():
        state.claim(kit.name, observer)
        health, observer = Health(state.path), ActivityRecorder(state.path, observer)
        state.remember_data(config.data)
        on_stall = partial(_exit_stalled, health, observer, threading.current_thread())
        try:
            _check_kit(kit, observer)
            if health.was_revoked:  # Raises again if it still is, before anything is loaded.
                with suppress(grpc.RpcError, KeyRefusedError):
                    Connection(kit, state.node(kit)).close(sign_out=True)
            if not _fetch_until_done(config.data, health, observer, stop):
                return
            health.record_problem("It is starting, and checks its device, backbones and data.")
            with _watchdog(on_stall, observer), observer.doing("starting"):
                app, records = load_site(kit.name, config, observer, kit)
            connect = partial(_connect, kit, state, ReceivedObjects())
            with Reconnector(kit, connect, health, observer, stop) as reconnector:
                consent = Approvals(state.path)
                decision = consent.latest_decision()
                while connection := reconnector.wait_for_connection():
                    _answer_one(connection, app, records, health, observer, on_stall)
                    if decision != (decision := consent.latest_decision()):
                        connection.renew()
        except InputError as error:
            is_revoked = isinstance(error, RevokedError)
            health.record_problem(str(error), is_final=True, revoked=is_revoked)
            raise


def _fetch_until_done(
    data: DataSettings, health: Health, observer: Observer, stop: threading.Event
) -> bool:
    """Waits for a PACS that is away, since nobody may be there to start the site again."""
    while data.pacs:
        try:
            health.record_problem("It is starting, and fetches its images from the PACS.")
            fetch_from_pacs(data.path, data, observer)
            break
        except PacsAwayError as error:
            health.record_problem(str(error))
            observer.note(f"{error} Trying again in {_PACS_SECONDS} seconds.")
            if stop.wait(_PACS_SECONDS):
                return False
    return True


def load_site(
    name: str, config: SiteConfig, observer: Observer, kit: SiteKit | None = None
) -> tuple[ClientApp, Records]:
    """Settles the policy, repairs the records, and checks the device, backbones and data.

    The state folder must be locked. Without a kit the site cannot join a masked study.
    """
    policy = config.state.policy(config.policy)
    observer.note(f"Policy ({config.state.path / POLICY_NAME}): {policy.differences()}.")
    for note in policy.notes():
        observer.note(note)
    records = Records(config.state.path, policy, observer)
    records.repair()
    return _build_app(name, config, policy, observer, kit), records


def _build_app(
    name: str, config: SiteConfig, policy: Policy, observer: Observer, kit: SiteKit | None
) -> ClientApp:
    # PyTorch takes seconds to import, so the quick checks come first.
    from fedprompt.client.app import client_app
    from fedprompt.client.deployment.resources import SiteResources
    from fedprompt.client.site import Site

    state = config.state
    resources = SiteResources(config.data, state.path, config.backbones, config.compute, observer)
    site = Site(
        name,
        state.path,
        resources.parts_for,
        resources.encoder_for,
        observer,
        keeps_models=True,
        forget_data=resources.data.forget,
        keep_cohort=resources.data.keep_cohort,
        made_model=resources.data.made_model,
        inventory_for=resources.inventory_for,
        policy=policy,
        audit=AuditLog(state.path),
    )
    if kit:
        site = replace(site, signing_key=cache(kit.private_key))
    return client_app(lambda _: site)


def _check_kit(kit: SiteKit, observer: Observer) -> None:
    kit.private_key()
    read_certificate(kit.authority)
    if os.name == "posix" and kit.key.stat().st_mode & 0o077:
        observer.note(f"Other users can read the site's key. Run: chmod 600 {kit.key}")


def _connect(kit: SiteKit, state: SiteState, received: ReceivedObjects) -> Connection:
    connection = Connection(kit, state.node(kit), received)
    with suppress(OSError):  # It only shortens the next sign-in.
        state.remember(kit, connection.node_id)
    return connection


def _answer_one(
    connection: Connection,
    app: ClientApp,
    records: Records,
    health: Health,
    observer: ActivityRecorder,
    on_stall: Callable[[str], None],
) -> None:
    """Whatever goes wrong on the way, the coordinator repeats its request on a new connection."""

    def work(message: Message, context: Context) -> Message:
        # Not around the upload, which uses no processor on a slow line.
        watchdog = _watchdog(on_stall, observer, message.metadata.ttl / 60)
        with watchdog, observer.doing("answering the coordinator"):
            reply = app(message, context)
        has_failed = holds(reply.content, FailureReply)
        health.record_fault(
            _FAULTS.get(unpack(reply.content, FailureReply)[0].failure) if has_failed else None
        )
        return reply

    try:
        if message := connection.receive():
            records.repair_if_changed()
            connection.answer(message, work)
    except InputError:
        raise
    except Exception as error:
        if not isinstance(error, grpc.RpcError) and not connection.lost.is_set():
            observer.note(f"Lost a message: {first_line(error)}.")
        connection.lost.set()


@contextmanager
def _watchdog(
    on_stall: Callable[[str], None], activity: ActivityRecorder, minutes: float = math.inf
) -> Iterator[None]:
    """Notices work that uses no processor time, as on a lost drive, or that gets no further.

    `minutes` is how long the coordinator waits for it. Busy work is given up only once it could not
    be in time anyway: when one step has taken all of that, or one of several batches half.
    """
    done, is_main = threading.Event(), threading.current_thread() is threading.main_thread()

    def set_alarm() -> None:
        """Code that hangs without releasing the interpreter's lock stops `watch` too."""
        if is_main:
            faulthandler.dump_traceback_later(_FROZEN_SECONDS, file=2, exit=True)

    def watch() -> None:
        idle_checks, used = 0, time.process_time()
        quiet_checks, steps = 0, activity.steps
        while not done.wait(_WATCHDOG_SECONDS):
            set_alarm()
            before, used = used, time.process_time()
            is_idle = used - before < _MIN_SHARE_OF_A_CORE * _WATCHDOG_SECONDS
            idle_checks = idle_checks + 1 if is_idle else 0
            quiet_checks = quiet_checks + 1 if steps == (steps := activity.steps) else 0
            limit = (
                (_BATCH_CHECKS, minutes / 2) if activity.is_mid_pass else (_STEP_CHECKS, minutes)
            )
            if idle_checks == _MAX_IDLE_CHECKS or quiet_checks >= max(limit):
                on_stall(STALLED if idle_checks else SPINNING)
                break

    set_alarm()
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join(_EXIT_SECONDS)  # Or it might set the alarm once more.
        if is_main:
            faulthandler.cancel_dump_traceback_later()


def _exit_stalled(health: Health, observer: Observer, worker: threading.Thread, why: str) -> None:
    """A thread cannot be ended, but a process can, for its service manager to start it again."""
    if worker is threading.main_thread():
        # The timer comes first, since the state folder may be on the lost drive too.
        threading.Timer(_EXIT_SECONDS, os._exit, [1]).start()
        health.record_problem(why, is_final=True)
    observer.note(why)
