"""The federation's private certificate authority, and the coordinator's certificate."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedprompt.common.wire.kits import LOOPBACK, ip_address

_AUTHORITY = "fedprompt authority"
_AUTHORITY_DAYS, _SERVER_DAYS = 3650, 825

Key = ec.EllipticCurvePrivateKey


def authority_certificate(key: Key) -> bytes:
    usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # Signing.
    builder = (
        _builder(_AUTHORITY, key, _AUTHORITY_DAYS)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
    )
    return _signed(builder, key)


def server_certificate(key: Key, hosts: Sequence[str], authority_key: Key) -> bytes:
    """It is valid for `hosts`, and for loopback."""
    builder = _builder("fedprompt coordinator", key, _SERVER_DAYS)
    return _signed(_for_hosts(builder, hosts), authority_key)


def self_signed_certificate(key: Key, hosts: Sequence[str]) -> bytes:
    """For a console that was given no other."""
    builder = _builder("fedprompt console", key, _SERVER_DAYS, issuer="fedprompt console")
    return _signed(_for_hosts(builder, hosts), key)


def _for_hosts(builder: x509.CertificateBuilder, hosts: Sequence[str]) -> x509.CertificateBuilder:
    names = [
        x509.IPAddress(address) if (address := ip_address(host)) else x509.DNSName(host)
        for host in dict.fromkeys([*hosts, LOOPBACK])
    ]
    return (
        builder.add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _builder(
    subject: str, key: Key, days: int, issuer: str = _AUTHORITY
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(_name(subject))
        .issuer_name(_name(issuer))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _signed(builder: x509.CertificateBuilder, authority_key: Key) -> bytes:
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key())
    certificate = builder.add_extension(issuer, critical=False).sign(authority_key, hashes.SHA256())
    return certificate.public_bytes(serialization.Encoding.PEM)
