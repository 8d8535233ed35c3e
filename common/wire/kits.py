"""Kits: the folder that each party gets from `fedprompt provision`."""

import ipaddress
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedprompt.common import migrations
from fedprompt.common.errors import InputError, first_line
from fedprompt.common.files import storage

LOOPBACK = "127.0.0.1"
MANIFEST = "kit.json"
AUTHORITY = "ca.crt"
SITE_KEY = "site.key"
# What the coordinator adds when it refuses such a key.
REVOKED = "revoked"


@dataclass(frozen=True)
class ServerKit:
    path: Path
    hosts: tuple[str, ...]
    port: int

    @classmethod
    def read(cls, path: Path) -> "ServerKit":
        hosts, port = _manifest(path, "server", hosts=list, port=int)
        return cls(path.resolve(), tuple(hosts), port)

    @property
    def authority(self) -> Path:
        return self.path / AUTHORITY

    @property
    def certificate(self) -> Path:
        return self.path / "server.pem"

    @property
    def key(self) -> Path:
        return self.path / "server.key"

    def sites(self, *, revoked: bool = False) -> dict[str, bytes]:
        """Each site's public key, in the form by which Flower knows a node."""
        keys = {}
        for file in sorted(self.key_folder(revoked=revoked).glob("[!.]*.pub")):
            try:
                keys[file.stem] = node_key(read_public_key(file))
            except InputError:
                if file.exists():  # Otherwise it was revoked just now.
                    raise
        return keys

    def leads(self) -> dict[str, ec.EllipticCurvePublicKey]:
        """Each lead's public key. One that cannot be read signs nobody in."""
        keys = {}
        for file in sorted(self.lead_folder.glob("[!.]*.pub")):
            with suppress(InputError):
                keys[file.stem] = read_public_key(file)
        return keys

    @property
    def lead_folder(self) -> Path:
        return self.path / "leads"

    def revoked_keys(self) -> Iterator[bytes]:
        """Those that can be read. They only choose the words of a refusal."""
        for file in self.key_folder(revoked=True).glob("[!.]*.pub"):
            with suppress(InputError):
                yield node_key(read_public_key(file))

    def key_folder(self, *, revoked: bool = False) -> Path:
        return self.path / ("revoked" if revoked else "sites")


@dataclass(frozen=True)
class SiteKit:
    path: Path
    name: str
    host: str
    port: int
    public_key: str

    role: ClassVar[str] = "site"

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(
            path.resolve(), *_manifest(path, cls.role, name=str, host=str, port=int, public_key=str)
        )

    @property
    def address(self) -> str:
        return address(self.host, self.port)

    @property
    def authority(self) -> Path:
        return self.path / AUTHORITY

    @property
    def key(self) -> Path:
        return self.path / f"{self.role}.key"

    def private_key(self) -> ec.EllipticCurvePrivateKey:
        if not self.key.exists():
            raise InputError(
                f"The kit has no key. Copy the private key whose public half you gave to the "
                f"coordinator to {self.key}."
            )
        try:
            key = serialization.load_ssh_private_key(self.key.read_bytes(), None)
        except (OSError, ValueError, TypeError, UnsupportedAlgorithm) as error:
            raise InputError(
                f"Cannot read {self.key}: {first_line(error)}. It must be an OpenSSH key without "
                "a passphrase, readable by this user."
            ) from error
        if (
            not isinstance(key, ec.EllipticCurvePrivateKey)
            or ssh_text(key.public_key()) != self.public_key
        ):
            raise InputError(f"{self.key} is not the key that {self.name!r} was provisioned with.")
        return key


class LeadKit(SiteKit):
    """With it a consortium's lead steers the coordinator from another machine."""

    role = "lead"


def role_of(path: Path) -> object:
    """Whose kit a folder is: the "server"'s, a "site"'s or a "lead"'s."""
    return _read_manifest(path).get("role")


def read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read the certificate {path}: {first_line(error)}.") from error


def read_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    try:
        content = path.read_bytes().removeprefix(b"\xef\xbb\xbf").strip()
        if b"PRIVATE KEY" in content:
            raise ValueError("it is a private key, which must stay at its site")
        key = serialization.load_ssh_public_key(content)
    except (OSError, ValueError, UnsupportedAlgorithm) as error:
        raise InputError(f"Cannot read the public key {path}: {first_line(error)}.") from error
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{path} is not an ECDSA key. Make one with `fedprompt keygen`.")
    return key


def ssh_text(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    ).decode()


def node_key(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _read_manifest(path: Path) -> dict[str, Any]:
    if not (path / MANIFEST).is_file():
        raise InputError(
            f"{path} is not a kit: it has no {MANIFEST}. `fedprompt provision` makes kits."
        )
    return storage.read_json(path / MANIFEST, migrations.KIT)


def _manifest(path: Path, role: str, **fields: type) -> list[Any]:
    content = _read_manifest(path)
    if content.get("role") != role:
        needed = "server's or a lead" if role == LeadKit.role else role
        raise InputError(
            f"{path} is a {content.get('role')}'s kit, and this command needs a {needed}'s."
        )
    for name, kind in fields.items():
        if not isinstance(content.get(name), kind):
            raise InputError(f"{path / MANIFEST} has no valid {name!r}.")
    return [content[name] for name in fields]
