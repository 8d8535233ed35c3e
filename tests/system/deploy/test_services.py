import re
import shutil
import subprocess
from pathlib import PurePath

import pytest
from typer.main import get_command

from commands import FEDPROMPT
from fedprompt.cli.main import app
from studies import ROOT

FOLDER = ROOT / "deploy/systemd"
UNITS = ["fedprompt-server.service", "fedprompt-site.service"]
PROGRAM = "/opt/fedprompt/bin/fedprompt"

needs_systemd = pytest.mark.skipif(
    not shutil.which("systemd-analyze"), reason="needs systemd-analyze on PATH"
)


def assignments(file):
    return dict(re.findall(r"^(\w+)=(.*)", (FOLDER / file).read_text(), re.MULTILINE))


def options(unit):
    """What fedprompt makes of the unit's command."""
    variables = assignments("site.env")
    line = re.sub(
        r"\$\{?(\w+)\}?", lambda match: variables[match[1]], assignments(unit)["ExecStart"]
    )
    program, name, *arguments = line.split()
    assert program == PROGRAM
    return get_command(app).commands[name].make_context(name, arguments).params


def analyze(tmp_path, unit, *arguments):
    (tmp_path / unit).write_text((FOLDER / unit).read_text().replace(PROGRAM, FEDPROMPT))
    command = ["systemd-analyze", *arguments, tmp_path / unit]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@needs_systemd
@pytest.mark.parametrize("unit", UNITS)
def test_systemd_accepts_every_line(tmp_path, unit):
    result = analyze(tmp_path, unit, "verify")
    # A line that it cannot read is only worth a warning to it.
    assert [line for line in result.stderr.splitlines() if unit in line] == []
    assert result.returncode == 0, result.stderr


@needs_systemd
@pytest.mark.parametrize("unit", UNITS)
def test_systemd_rates_the_exposure_as_low(tmp_path, unit):
    result = analyze(tmp_path, unit, "security", "--offline=true", "--threshold=25")
    if "unrecognized option" in result.stderr:
        pytest.skip("needs systemd 250")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("unit", "written"), list(zip(UNITS, [["kit", "runs"], ["state"]], strict=True))
)
def test_a_service_has_its_own_user_and_can_write_where_it_must(unit, written):
    settings = assignments(unit)
    writable = f"/var/lib/{settings['StateDirectory']}"
    users = (FOLDER / "sysusers.conf").read_text()
    assert re.search(rf"^u {settings['User']} .* {writable}$", users, re.MULTILINE)
    given = options(unit)
    folders = [name for name in ("kit", "runs", "state", "data") if name in given]
    assert [name for name in folders if PurePath(given[name]).is_relative_to(writable)] == written
    assert (settings["Restart"], settings["StartLimitIntervalSec"]) == ("always", "0")


def test_a_failing_site_does_not_restart_in_a_tight_loop():
    assert options("fedprompt-site.service")["linger"]


def test_root_makes_the_gpus_device_files_and_a_site_starts_without_them():
    lines = re.findall(r"^ExecStartPre=(.*)", (FOLDER / UNITS[1]).read_text(), re.MULTILINE)
    assert all(line.startswith("-+/usr/bin/nvidia-") for line in lines)
    assert any("nvidia-modprobe -u" in line for line in lines)
