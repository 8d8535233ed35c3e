import re
import ssl

import httpx
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from commands import fedprompt
from consoles import console
from fedprompt.server.deployment.certificates import self_signed_certificate
from ports import free_port


def test_it_listens_on_loopback_alone_and_prints_one_address(tmp_path):
    with console(tmp_path, "--port", port := free_port()) as address:
        assert re.fullmatch(rf"http://127\.0\.0\.1:{port}/\?token=[0-9a-f]{{48}}", address)
        assert "holds no run yet" in httpx.get(address, trust_env=False).text
        with pytest.raises(httpx.ConnectError):
            httpx.get(address.replace("127.0.0.1", "127.0.0.2"), trust_env=False)
        taken = fedprompt("console", tmp_path, "--port", port)
    assert taken.returncode == 2
    assert "Cannot serve the console" in taken.stderr


def test_on_any_other_address_it_speaks_only_tls(tmp_path):
    with console(tmp_path, "--listen", "0.0.0.0") as address:
        assert address.startswith("https://localhost:")
        answer = httpx.get(address, verify=False, trust_env=False)
        assert answer.status_code == 200
        assert "Secure" in answer.headers["set-cookie"]
        with pytest.raises(httpx.TransportError):
            httpx.get(address.replace("https", "http"), trust_env=False)


def test_it_answers_under_the_names_of_a_given_certificate(tmp_path):
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = self_signed_certificate(key, ["console.example.org"])
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (file := tmp_path / "own.pem").write_bytes(private + certificate)
    trusted = ssl.create_default_context(cadata=certificate.decode())
    with console(tmp_path, "--certificate", file) as address:
        for host, status in (("console.example.org", 200), ("other.example.org", 403)):
            answer = httpx.get(address, headers={"Host": host}, verify=trusted, trust_env=False)
            assert answer.status_code == status
    file.write_bytes(certificate)
    assert "its private key" in fedprompt("console", tmp_path, "--certificate", file).stderr
