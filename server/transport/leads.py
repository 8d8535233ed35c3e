"""Serves a lead's calls on the sites' port. A site's key opens none of them."""

import base64
import hashlib
import json
import time
from pathlib import PurePath
from typing import Any

import grpc
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from fedprompt.common.errors import InputError, RunError
from fedprompt.common.files.storage import write_atomically
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import flatten, named_files
from fedprompt.common.wire import kits, lead
from fedprompt.common.wire.kits import ServerKit
from fedprompt.common.wire.messages import PROTOCOL
from fedprompt.server.deployment.control import Control
from fedprompt.server.deployment.control_files import ControlFiles

_ACTIONS = (
    *("status", "check", "submit", "progress", "stop"),
    *("survey", "latest_survey", "list_files", "read_file"),
)
_SUFFIXES = (".toml", ".json", ".safetensors")


def lead_service(kit: ServerKit, files: ControlFiles) -> grpc.GenericRpcHandler:
    def call(request: bytes, context: grpc.ServicerContext) -> bytes:
        control = Control(kit, _sign_in(kit, request, context))
        try:
            return json.dumps(_answer(control, files, json.loads(request))).encode()
        except InputError as error:
            return json.dumps({"input_error": str(error)}).encode()
        except RunError as error:
            return json.dumps({"run_error": str(error)}).encode()

    handlers = {lead.METHOD: grpc.unary_unary_rpc_method_handler(call)}
    return grpc.method_handlers_generic_handler(lead.SERVICE, handlers)


def _sign_in(kit: ServerKit, request: bytes, context: grpc.ServicerContext) -> str:
    """The lead's name. Keys are read for every call, so a revocation holds at once."""
    headers = dict(context.invocation_metadata())
    signed_at, shown = headers.get(lead.TIME_HEADER, ""), headers.get(lead.KEY_HEADER)
    for name, key in kit.leads().items():
        if kits.node_key(key) == shown:
            try:
                signature, text = (
                    headers[lead.SIGNATURE_HEADER],
                    lead.signed_text(signed_at, request),
                )
                key.verify(signature, text, ec.ECDSA(hashes.SHA256()))
                if abs(time.time() - int(signed_at)) <= lead.CLOCK_SECONDS:
                    return name
            except (InvalidSignature, KeyError, ValueError):
                break
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "its clock is over 5 minutes off")
    why = "its key is revoked" if shown in {*kit.revoked_keys()} else "its key is no lead's"
    context.abort(grpc.StatusCode.UNAUTHENTICATED, why)
    raise AssertionError  # `abort` raises.


def _answer(control: Control, files: ControlFiles, request: dict[str, Any]) -> dict[str, Any]:
    if request.get("protocol") != PROTOCOL or request.get("action") not in _ACTIONS:
        raise InputError("The coordinator runs another release. Install the same one as it has.")
    arguments = request["arguments"]
    if "values" in arguments:
        arguments["values"] = _with_uploads(flatten(arguments["values"]), request["files"], files)
    return {"result": getattr(control, request["action"])(**arguments)}


def _with_uploads(values: Values, uploads: dict[str, str], files: ControlFiles) -> Values:
    """A setting that names a file gets the one that came with the call, and never one from here."""
    for key, path in named_files(values).items():
        if key not in uploads:
            raise InputError(f"{key} names a file, which did not come with the study.")
        content, suffix = base64.b64decode(uploads[key]), PurePath(path).suffix.lower()
        name = hashlib.sha256(content).hexdigest()[:32] + suffix * (suffix in _SUFFIXES)
        files.uploads.mkdir(exist_ok=True)
        write_atomically(files.uploads / name, content)
        values = values | {key: str(files.uploads / name)}
    return values
