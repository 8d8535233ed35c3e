"""Has a site or a coordinator's working process hang while busy, once a file tells it to.

From then on its watchdog is impatient, so that nobody waits the real ten minutes.
"""

import os
from pathlib import Path

_COORDINATOR = """
from fedprompt.server.deployment import coordinator
coordinator._RUNNER, coordinator._SILENT_SECONDS = "spinning:in_runner", 4
"""


def start(services, name):
    """As `Services.start`. The process hangs once there is a file `trigger(services, name)`."""
    patch = f"import spinning; spinning.in_site({str(trigger(services, name))!r})"
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]))
    services.start(name, _COORDINATOR if name == "server" else patch, PYTHONPATH=path)


def trigger(services, name):
    return services.folder / f"spin-{name}"


def _spin_before(owner, name, trigger, hurry):
    original = getattr(owner, name)

    def spin_or_call(*arguments):
        if trigger.exists():
            trigger.unlink()
            hurry()
            while True:
                pass
        return original(*arguments)

    setattr(owner, name, spin_or_call)


def in_site(trigger):
    from fedprompt.client.deployment import activity, service

    service._WATCHDOG_SECONDS, service._EXIT_SECONDS = 2, 0.3

    def hurry():
        service._WATCHDOG_SECONDS = 0.02

    _spin_before(activity.ActivityRecorder, "advanced", Path(trigger), hurry)


def in_runner(parent, runs, *arguments):
    from fedprompt.server.deployment import runner

    def hurry():
        runner._STUCK_SECONDS = 0

    _spin_before(runner._RunningStudy, "round_finished", Path(runs).parent / "spin-server", hurry)
    runner.main(parent, runs, *arguments)
