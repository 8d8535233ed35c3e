"""Serves the pages that fit a folder: on loopback, or else with TLS."""

import hashlib
import secrets
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import uvicorn
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from fastapi import FastAPI

from fedprompt.api import InputError, Observer
from fedprompt.common.errors import first_line
from fedprompt.common.wire import kits
from fedprompt.console.guard import Guard
from fedprompt.console.lead import lead_app
from fedprompt.console.runs import runs_app
from fedprompt.console.site import site_app
from fedprompt.server.deployment.certificates import self_signed_certificate


def serve(
    folder: Path,
    listen: str | None,
    port: int | None,
    certificate: Path | None,
    announce: Callable[[str], None],
    observer: Observer,
) -> None:
    """Runs until it is interrupted. `announce` gets the address, with its token."""
    app, listen = app_for(folder), listen or kits.LOOPBACK
    listening, ip = _listen(listen, port or 0), kits.ip_address(listen)
    host, port = "localhost" if ip and ip.is_unspecified else listen, listening.getsockname()[1]
    is_loopback = ip.is_loopback if ip else listen == "localhost"
    names = ["localhost", host, *(() if is_loopback else (socket.gethostname(),))]
    config = uvicorn.Config(app, log_level="warning", proxy_headers=False, server_header=False)
    config.load()
    if certificate:
        config.ssl = _tls(certificate)
        names += _names_in(certificate)
    elif not is_loopback:
        config.ssl = _self_signed_tls(names, observer)
    token = secrets.token_hex(24)
    app.middleware("http")(Guard(token, port, {name.lower() for name in names}))
    announce(f"http{'s' * bool(config.ssl)}://{kits.address(host, port)}/?token={token}")
    uvicorn.Server(config).run([listening])


def app_for(folder: Path) -> FastAPI:
    if (folder / "site.json").exists():
        return site_app(folder)
    if not (folder / kits.MANIFEST).exists():
        return runs_app(folder)
    if kits.role_of(folder) == "server":
        return lead_app(folder, "The coordinator")
    if kits.role_of(folder) == "site":
        raise InputError(f"{folder} is a site's kit. Give the site's --state folder.")
    return lead_app(folder, kits.LeadKit.read(folder).name)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        place = kits.address(host, port)
        raise InputError(f"Cannot serve the console on {place}: {first_line(error)}.") from error


def _tls(file: Path) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(file, password="")
    except OSError as error:
        raise InputError(
            f"Cannot use {file}: {first_line(error)}. It must be a PEM file that holds the "
            "certificate and its private key, without a password."
        ) from error
    return context


def _names_in(file: Path) -> list[str]:
    with suppress(x509.ExtensionNotFound):
        extensions = kits.read_certificate(file).extensions
        names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return names.get_values_for_type(x509.DNSName)
    return []


def _self_signed_tls(names: list[str], observer: Observer) -> ssl.SSLContext:
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = self_signed_certificate(key, names)
    digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate.decode())).hexdigest()
    observer.note(
        "The console's certificate is self-signed, so a browser will warn of it. Go on only if "
        f"the browser shows this SHA-256 fingerprint: {digest}"
    )
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with TemporaryDirectory() as folder:
        (file := Path(folder, "console.pem")).write_bytes(certificate + private)
        return _tls(file)
