"""Makes kits, and later adds or revokes one, or renews the certificate. It overwrites no kit."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fedprompt.common import migrations
from fedprompt.common.errors import InputError, first_line, listing, suggestion
from fedprompt.common.files import storage
from fedprompt.common.files.storage import write_private
from fedprompt.common.language.names import FOLDER_NAME_RULE, fold_name, is_folder_name
from fedprompt.common.wire import kits
from fedprompt.common.wire.kits import ServerKit
from fedprompt.server.deployment import certificates

SERVER = "server"
DEFAULT_PORT = 9092
_AUTHORITY_KEY = "ca.key"
_HOST_NAME = re.compile(r"(?=.{1,253}$)[a-z0-9_][a-z0-9_-]{0,62}(\.[a-z0-9_][a-z0-9_-]{0,62})*")


def provision(
    out: Path,
    hosts: Sequence[str],
    port: int | None,
    sites: Mapping[str, Path | None],
    leads: Mapping[str, Path | None],
    if_missing: bool,
) -> list[str]:
    """Makes the kits that `out` lacks and returns their names. Each may bring a public key."""
    hosts = _checked_hosts(hosts)
    if port is not None and not 0 < port < 2**16:
        raise InputError(f"--port {port} is not a port: it must be from 1 to 65535.")
    server = ServerKit.read(out / SERVER) if (out / SERVER / kits.MANIFEST).exists() else None
    if server is None and not (hosts and sites):
        raise InputError("A new federation needs --host and at least one --site.")
    if server and (set(hosts) - set(server.hosts) or port not in (None, server.port)):
        raise InputError(
            f"{server.path} was made for {listing(server.hosts)}, port {server.port}, and is never "
            "overwritten. Choose another --out, or add a host with `fedprompt renew`."
        )
    if server and if_missing:  # A script that runs at every start must not undo a revocation.
        revoked = {name.rpartition(".")[0] for name in server.sites(revoked=True)}
        sites = {name: key for name, key in sites.items() if name not in revoked}
        leads = {name: key for name, key in leads.items() if name not in revoked}
    if both := sites.keys() & leads.keys():
        raise InputError(f"{min(both)!r} cannot be both a site and a lead.")
    new = _new_members(server, sites, leads)
    made = list(new) if server else [SERVER, *new]
    for name in made:
        if (out / name).exists() and (not (out / name).is_dir() or any((out / name).iterdir())):
            raise InputError(f"{out / name} already exists, and a kit is never overwritten.")
    try:
        server = server or _write_server_kit(out / SERVER, hosts, port or DEFAULT_PORT)
        for name, public_key in new.items():
            _write_kit(out / name, "lead" if name in leads else "site", public_key, server)
    except OSError as error:
        raise InputError(f"Cannot write the kits to {out}: {first_line(error)}.") from error
    return made


def keygen(path: Path) -> Path:
    """A site's own key pair. Returns the public half, the only one to hand over."""
    public = path.with_name(f"{path.stem}.pub")
    if path == public:
        raise InputError("--out names the private key, such as site.key; its .pub goes beside it.")
    if path.exists() or public.exists():
        raise InputError(f"{path if path.exists() else public} exists. A key is never overwritten.")
    try:
        public.write_text(kits.ssh_text(_write_site_key(path)) + "\n")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {first_line(error)}.") from error
    return public


def revoke(server: ServerKit, site: str) -> None:
    folders = (server.key_folder(), server.lead_folder)
    known = {file.stem: file for folder in folders for file in folder.glob("*.pub")}
    if site not in known:
        raise InputError(f"The federation has no site or lead {site!r}.{suggestion(site, known)}")
    revoked = server.key_folder(revoked=True)
    revoked.mkdir(exist_ok=True)
    number = len(list(revoked.iterdir())) + 1  # The same name may be revoked more than once.
    known[site].rename(revoked / f"{site}.{number}.pub")


def renew(server: ServerKit, more_hosts: Sequence[str]) -> None:
    """A new certificate from the same authority, so that every site's kit stays valid."""
    hosts = list(dict.fromkeys([*server.hosts, *_checked_hosts(more_hosts)]))
    key, authority = _read_key(server.key), _read_key(server.path / _AUTHORITY_KEY)
    certificate = certificates.server_certificate(key, hosts, authority)
    storage.write_atomically(server.certificate, certificate)
    _write_manifest(server.path, role=SERVER, hosts=hosts, port=server.port)


def _checked_hosts(typed: Sequence[str]) -> list[str]:
    hosts = [host.strip().lower().strip("[]") for host in typed]
    for host in hosts:
        address = kits.ip_address(host)
        if address.is_unspecified if address else not _HOST_NAME.fullmatch(host):
            raise InputError(
                f"--host {host!r} must be a name or an address by which sites reach the "
                "coordinator, without a scheme or a port."
            )
    return hosts


def _new_members(
    server: ServerKit | None, sites: Mapping[str, Path | None], leads: Mapping[str, Path | None]
) -> dict[str, ec.EllipticCurvePublicKey | None]:
    """No name or key serves twice, so that a site's key is never a lead's too."""
    known_leads = {n: kits.node_key(key) for n, key in server.leads().items()} if server else {}
    known = (server.sites() if server else {}) | known_leads
    used_keys = {*known.values(), *(server.sites(revoked=True).values() if server else ())}
    used_names = {fold_name(name) for name in (SERVER, *known)}
    new = {}
    for name, file in {**sites, **leads}.items():
        key = kits.read_public_key(file) if file else None
        is_known = name in known and (name in leads) == (name in known_leads)
        if is_known and (key is None or kits.node_key(key) == known[name]):
            continue
        if not is_folder_name(name):
            raise InputError(f"{name!r} cannot name a site or lead: {FOLDER_NAME_RULE}.")
        if fold_name(name) in used_names:
            raise InputError(f"The name {name!r} is taken. To change its key, revoke it first.")
        if key and kits.node_key(key) in used_keys:
            raise InputError(
                f"The key in {file} is another site's or lead's, or was revoked. Make a new one."
            )
        used_names.add(fold_name(name))
        used_keys |= {kits.node_key(key)} if key else set()
        new[name] = key
    return new


def _write_server_kit(folder: Path, hosts: Sequence[str], port: int) -> ServerKit:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    kit = ServerKit(folder, tuple(hosts), port)
    authority = _generate_key(folder / _AUTHORITY_KEY, ec.SECP256R1(), PrivateFormat.PKCS8)
    key = _generate_key(kit.key, ec.SECP256R1(), PrivateFormat.PKCS8)
    kit.authority.write_bytes(certificates.authority_certificate(authority))
    kit.certificate.write_bytes(certificates.server_certificate(key, hosts, authority))
    kit.key_folder().mkdir()
    _write_manifest(folder, role=SERVER, hosts=hosts, port=port)
    return kit


def _write_kit(
    folder: Path, role: str, public_key: ec.EllipticCurvePublicKey | None, server: ServerKit
) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    text = kits.ssh_text(public_key or _write_site_key(folder / f"{role}.key"))
    (folder / kits.AUTHORITY).write_bytes(server.authority.read_bytes())
    name = folder.name
    _write_manifest(
        folder, role=role, name=name, host=server.hosts[0], port=server.port, public_key=text
    )
    keys = server.lead_folder if role == "lead" else server.key_folder()
    keys.mkdir(exist_ok=True)
    storage.write_atomically(keys / f"{name}.pub", f"{text}\n".encode())


def _write_site_key(path: Path) -> ec.EllipticCurvePublicKey:
    return _generate_key(path, ec.SECP384R1(), PrivateFormat.OpenSSH).public_key()


def _generate_key(path: Path, curve: ec.EllipticCurve, form: PrivateFormat) -> certificates.Key:
    key = ec.generate_private_key(curve)
    write_private(path, key.private_bytes(Encoding.PEM, form, NoEncryption()))
    return key


def _write_manifest(folder: Path, **content: object) -> None:
    storage.write_json(folder / kits.MANIFEST, content, migrations.KIT)


def _read_key(path: Path) -> certificates.Key:
    try:
        key = serialization.load_pem_private_key(path.read_bytes(), None)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}.") from error
    if not isinstance(key, certificates.Key):
        raise InputError(f"{path} is not the key that `fedprompt provision` made.")
    return key
