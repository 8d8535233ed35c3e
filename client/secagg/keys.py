"""Keys for one attempt, and the masks that follow from them. All primitives are a library's."""

import hashlib
import json
from collections.abc import Mapping

import numpy as np
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from flwr.app import ConfigRecord, RecordDict

from fedprompt.client.gate.policy import DeclinedError
from fedprompt.client.site import Site, SiteError
from fedprompt.common.files.storage import Arrays
from fedprompt.common.queries.base import Query
from fedprompt.common.queries.greeting import KeyQuery
from fedprompt.common.statistics.fixed_point import Whole
from fedprompt.common.wire.masking import Attempt, Offer, Secret
from fedprompt.common.wire.messages import Failure, Rule, digests

_KEPT = "masking"
_SIGNING = ec.ECDSA(hashes.SHA256())


def offer_key(
    site: Site,
    memory: RecordDict,
    query: KeyQuery,
    needs_cover: tuple[Secret, ...],
    exposed: tuple[Secret, ...],
) -> Offer:
    """The private half stays in `memory`, in the place of any earlier one."""
    key = X25519PrivateKey.generate()
    memory[_KEPT] = ConfigRecord({"key": key.private_bytes_raw()})
    unsigned = Offer(
        key=key.public_key().public_bytes_raw().hex(),
        withholds=site.policy.withheld_topics,
        needs_cover=needs_cover,
        exposed=exposed,
        signature="",
    )
    text = unsigned.signed_text(query.study_id, query.roster or {}, query.attempt)
    signing_key = site.signing_key()
    assert signing_key, "the roster has the site's key"
    return unsigned.model_copy(update={"signature": signing_key.sign(text, _SIGNING).hex()})


def take_key(site: Site, memory: RecordDict, query: Query, attempt: Attempt) -> X25519PrivateKey:
    """It serves one message: whatever follows, it is forgotten here."""
    kept, roster = memory.config_records.get(_KEPT), query.roster or {}
    memory.pop(_KEPT, None)
    if attempt.offers.keys() != roster.keys():
        raise DeclinedError(Rule.ROSTER, "the attempt's keys are not those of the whole roster")
    for name, theirs in attempt.offers.items():
        try:
            signer = serialization.load_ssh_public_key(roster[name].encode())
            if not isinstance(signer, ec.EllipticCurvePublicKey):
                raise InvalidSignature
            text = theirs.signed_text(query.study_id, roster, attempt.id)
            signer.verify(bytes.fromhex(theirs.signature), text, _SIGNING)
        except (InvalidSignature, UnsupportedAlgorithm, ValueError) as error:
            raise DeclinedError(Rule.ROSTER, f"{name} has not signed its key") from error
    secret = kept["key"] if kept else None
    key = X25519PrivateKey.from_private_bytes(secret) if isinstance(secret, bytes) else None
    if key is None or key.public_key().public_bytes_raw().hex() != attempt.offers[site.name].key:
        raise SiteError(Failure.KEY_LOST) from ValueError("the attempt's key is used or lost")
    return key


def shared_context(query: Query, arrays: Arrays) -> bytes:
    """All that the sites' requests share. Sites shown different things get other masks."""
    shared = query.model_dump(mode="json", exclude={"base_round"})
    shown = {name: [digest, arrays[name].shape] for name, digest in digests(arrays).items()}
    text = json.dumps([type(query).__name__, shared, shown], sort_keys=True)
    return hashlib.sha256(text.encode()).digest()


def add_masks(
    values: Mapping[str, Whole], own: str, key: X25519PrivateKey, attempt: Attempt, shared: bytes
) -> dict[str, Whole]:
    """Of each pair of sites, one adds their stream and the other subtracts it, modulo 2^64."""
    found = {name: values[name].astype("<i8") for name in sorted(values)}
    for peer, theirs in attempt.offers.items():
        if peer == own:
            continue
        secret = key.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(theirs.key)))
        info = b"fedprompt mask 1" + shared + json.dumps(sorted([own, peer])).encode()
        seed = HKDF(hashes.SHA256(), 32, bytes.fromhex(attempt.id), info).derive(secret)
        stream = Cipher(algorithms.ChaCha20(seed, bytes(16)), None).encryptor()
        for value in found.values():
            mask = np.frombuffer(stream.update(bytes(value.nbytes)), "<i8").reshape(value.shape)
            (np.add if own < peer else np.subtract)(value, mask, out=value)
    return found
