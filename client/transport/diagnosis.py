"""Finds out why the coordinator cannot be reached, since gRPC reports every failure alike."""

import base64
import http.client
import ipaddress
import os
import socket
import ssl
from contextlib import closing, suppress
from urllib.parse import SplitResult, unquote, urlsplit

import grpc

from fedprompt.client.transport.connection import UNREACHABLE
from fedprompt.common.errors import first_line
from fedprompt.common.wire.kits import LOOPBACK, SiteKit

_SECONDS = 5
_HOST_MISMATCH_CODES = (62, 64)
_OUT_OF_DATE_CODES = (9, 10)
# gRPC takes the first of these that is set.
_PROXY_VARIABLES = ("grpc_proxy", "https_proxy", "http_proxy")
_EXEMPTION_VARIABLES = ("no_grpc_proxy", "no_proxy")


def diagnose_failure(kit: SiteKit, failure: grpc.RpcError) -> tuple[str, bool]:
    """What is wrong, and whether it is a mistake that waiting cannot fix."""
    if "timestamp" in (failure.details() or "").lower():
        return (
            "The coordinator refuses this machine's clock, which may be at most 5 seconds ahead "
            "of its own or 5 minutes behind. Synchronise both."
        ), True
    if failure.code() not in UNREACHABLE:
        return f"The coordinator has trouble of its own ({failure.code().name}).", False
    context = ssl.create_default_context(cafile=kit.authority)
    context.set_alpn_protocols(["h2"])
    variable, proxy = _proxy_for(kit)
    try:
        with closing(_open_probe(kit, proxy)) as probe:
            probe.connect()
            context.wrap_socket(probe.sock, server_hostname=kit.host).close()
    except ssl.SSLCertVerificationError as error:
        return (
            f"The certificate of the server at {kit.address} {_certificate_fault(kit, error)}.",
            True,
        )
    except (OSError, ValueError, http.client.HTTPException) as error:
        if proxy:
            return (
                f"The proxy {proxy.netloc.rpartition('@')[2]}, named by {variable}, does not reach "
                f"the coordinator at {kit.address}: {first_line(error)}. It must allow CONNECT to "
                f"port {kit.port}. To go around it, add {kit.host} to "
                f"{_first_set(_EXEMPTION_VARIABLES) or 'no_proxy'}."
            ), False
        if isinstance(error, socket.gaierror):
            return (
                f"The name {kit.host} cannot be resolved. Check this machine's DNS.{_proxy_hint()}",
                False,
            )
    return (
        f"The coordinator at {kit.address} does not answer. Check that it is running, and that the "
        f"firewall lets this machine out to TCP port {kit.port}.{_proxy_hint()}"
    ), False


def _proxy_for(kit: SiteKit) -> tuple[str, SplitResult | None]:
    variable = _first_set(_PROXY_VARIABLES)
    proxy = urlsplit(os.environ.get(variable, ""))
    is_direct = kit.host == LOOPBACK or _is_exempt(kit.host)
    return variable, proxy if proxy.scheme == "http" and not is_direct else None


def _is_exempt(host: str) -> bool:
    """By gRPC's rule: an entry is the host, a domain above it, or a network. `*` means nothing."""
    entries = os.environ.get(_first_set(_EXEMPTION_VARIABLES), "").lower().split(",")
    for entry in filter(None, map(str.strip, entries)):
        if f".{host.lower()}".endswith(f".{entry.removeprefix('.')}"):
            return True
        with suppress(ValueError):
            network = ipaddress.ip_network(entry, strict=False)
            if entry.partition("/")[2].isdigit() and ipaddress.ip_address(host) in network:
                return True
    return False


def _first_set(variables: tuple[str, ...]) -> str:
    return next((name for name in variables if name in os.environ), "")


def _open_probe(kit: SiteKit, proxy: SplitResult | None) -> http.client.HTTPConnection:
    if proxy is None:
        return http.client.HTTPConnection(kit.host, kit.port, timeout=_SECONDS)
    probe = http.client.HTTPConnection(proxy.hostname or "", proxy.port, timeout=_SECONDS)
    login = base64.b64encode(unquote(proxy.netloc.rpartition("@")[0]).encode()).decode()
    probe.set_tunnel(kit.host, kit.port, {"Proxy-Authorization": f"Basic {login}"} if login else {})
    return probe


def _proxy_hint() -> str:
    if "HTTPS_PROXY" in os.environ and not _first_set(_PROXY_VARIABLES):
        return " HTTPS_PROXY is not used: to go through a proxy, set https_proxy, in lower case."
    return ""


def _certificate_fault(kit: SiteKit, error: ssl.SSLCertVerificationError) -> str:
    if error.verify_code in _HOST_MISMATCH_CODES:
        return f"is not made for {kit.host}. Ask for `fedprompt renew --host {kit.host}`"
    if error.verify_code in _OUT_OF_DATE_CODES:
        return "is out of date. Check this machine's clock, or ask for `fedprompt renew`"
    return (
        f"was not signed by this kit's CA ({kit.authority}). Either the kit belongs to "
        "another federation, or something between here and there intercepts TLS"
    )
