import shutil

import pytest
from cryptography import x509

from commands import fedprompt
from fedprompt import api
from fedprompt.common.wire.kits import ServerKit, SiteKit, read_certificate


@pytest.fixture
def kits(tmp_path):
    hosts = ["Study.example.org", "192.0.2.7"]
    api.provision(tmp_path / "kits", hosts=hosts, port=9092, sites=["north", "St. Märy"])
    return tmp_path / "kits"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names_in(certificate):
    extension = read_certificate(certificate).extensions.get_extension_for_class(
        x509.SubjectAlternativeName
    )
    return {str(name.value) for name in extension.value}


def test_each_party_has_its_own_secrets_alone(kits):
    secrets = {path: text for path, text in contents(kits).items() if b"PRIVATE KEY" in text}
    expected = {"server/ca.key", "server/server.key", "north/site.key", "St. Märy/site.key"}
    assert {path.relative_to(kits).as_posix() for path in secrets} == expected
    assert len(set(secrets.values())) == 4
    assert {path.stat().st_mode & 0o777 for path in secrets} == {0o600}
    assert names_in(kits / "server/server.pem") == {"study.example.org", "192.0.2.7", "127.0.0.1"}


def test_adding_and_revoking_touch_no_other_kit(kits):
    before = contents(kits)
    assert api.provision(kits, sites=["north", "south"]) == ["south"]
    api.revoke("south", kit=kits / "server")
    assert api.provision(kits, sites=["south"], if_missing=True) == []
    assert before.items() <= contents(kits).items()
    assert list(ServerKit.read(kits / "server").sites()) == ["St. Märy", "north"]
    again = fedprompt("provision", "--host", "study.example.org", "--site", "north", "--out", kits)
    assert (again.returncode, "never overwritten" in again.stderr) == (2, True)


def test_a_site_can_bring_its_own_key(kits, tmp_path):
    public = api.keygen(tmp_path / "own.key")
    with pytest.raises(api.InputError, match="private key, which must stay"):
        api.provision(kits, public_keys={"east": tmp_path / "own.key"})
    api.provision(kits, public_keys={"east": public})
    kit = SiteKit.read(kits / "east")
    with pytest.raises(api.InputError, match="Copy the private key"):
        kit.private_key()
    shutil.copy(kits / "north/site.key", kit.key)
    with pytest.raises(api.InputError, match="not the key that 'east' was provisioned with"):
        kit.private_key()
    shutil.copy(tmp_path / "own.key", kit.key)
    assert kit.private_key().key_size == 384

    api.revoke("east", kit=kits / "server")
    with pytest.raises(api.InputError, match="was revoked"):
        api.provision(kits, public_keys={"west": public})


def test_renewing_keeps_the_authority(kits):
    api.renew(kit=kits / "server", hosts=["new.example.org"])
    assert {"new.example.org", "192.0.2.7"} <= names_in(kits / "server/server.pem")
    certificate = read_certificate(kits / "server/server.pem")
    certificate.verify_directly_issued_by(read_certificate(kits / "north/ca.crt"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sites": ["../up"]}, "cannot name a site"),
        ({"sites": ["fine", "Server"]}, "is taken"),
        ({"sites": ["NORTH"]}, "is taken"),
        ({"sites": ["fine"], "port": 1}, "never overwritten"),
        ({"hosts": ["https://study.example.org"]}, "without a scheme or a port"),
        ({"hosts": ["0.0.0.0"]}, "by which sites reach"),
    ],
)
def test_a_mistake_changes_nothing(kits, arguments, message):
    before = contents(kits.parent)
    with pytest.raises(api.InputError, match=message):
        api.provision(kits, **arguments)
    assert contents(kits.parent) == before


def test_a_site_checks_itself_before_joining(kits, tmp_path, pictures):
    def serve(kit="north", data=pictures, **more):
        api.serve_site(kits / kit, data=data, state=tmp_path / "state", **more)

    with pytest.raises(api.InputError, match="is a server's kit"):
        serve("server")
    with pytest.raises(api.InputError, match="can be set only by the study"):
        serve(settings={"rounds": 3})
    with pytest.raises(api.InputError, match="does not exist"):
        serve(data=tmp_path / "nowhere")
    with pytest.raises(api.InputError, match="holds the state of the site 'north'"):
        serve("St. Märy", data=tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"classes": ["a", "b"]}, "needs a `name`"),
        ({"name": "x"}, "needs `classes`"),
        ({"name": "x", "classes": ["a", "b"], "min_sites": 3}, "there are 2 sites"),
    ],
)
def test_a_study_is_checked_when_it_is_submitted(kits, settings, message):
    with pytest.raises(api.InputError, match=message):
        api.submit(kit=kits / "server", settings=settings)
