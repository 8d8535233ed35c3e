"""`Control`, called from the lead's own machine."""

import base64
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec

from fedprompt.common.errors import InputError, RunError, first_line
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import named_files
from fedprompt.common.wire import lead
from fedprompt.common.wire.kits import LOOPBACK, LeadKit, node_key
from fedprompt.common.wire.messages import MOST_BYTES, PROTOCOL
from fedprompt.server.survey.asking import SURVEY_SECONDS

_CALL_SECONDS = 90
# Base64 makes a file a third larger.
_MOST_UPLOAD_BYTES = MOST_BYTES // 2
_UNREACHABLE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)


class UnreachableError(RunError):
    """The coordinator did not answer a lead."""


@dataclass(frozen=True)
class RemoteControl:
    kit: LeadKit

    def status(self) -> dict[str, Any]:
        return dict(self._call("status", seconds=15))

    def check(self, values: Values) -> dict[str, Any]:
        return dict(self._call("check", values=values))

    def submit(self, values: Values) -> dict[str, Any]:
        return dict(self._call("submit", values=values))

    def progress(self, name: str, after: int = 0, wait: bool = False) -> dict[str, Any]:
        return dict(self._call("progress", name=name, after=after, wait=wait, patient=wait))

    def stop(self, name: str | None) -> str:
        return str(self._call("stop", name=name))

    def survey(self, values: Values) -> dict[str, Any]:
        return dict(self._call("survey", seconds=2 * SURVEY_SECONDS + 60, values=values))

    def latest_survey(self) -> dict[str, Any] | None:
        found: dict[str, Any] | None = self._call("latest_survey", seconds=15)
        return found

    def list_files(self, name: str) -> dict[str, str]:
        return dict(self._call("list_files", name=name))

    def read_file(self, name: str, file: str, offset: int) -> str:
        return str(self._call("read_file", name=name, file=file, offset=offset, patient=True))

    def _call(
        self, action: str, seconds: float = _CALL_SECONDS, patient: bool = False, **arguments: Any
    ) -> Any:
        """A `patient` call, which must be safe to repeat, outlasts a restart of the coordinator."""
        files = {
            k: _read_upload(k, path) for k, path in named_files(arguments.get("values", {})).items()
        }
        content = {"protocol": PROTOCOL, "action": action, "arguments": arguments, "files": files}
        request, deadline = json.dumps(content, default=str).encode(), time.monotonic() + seconds
        while True:
            try:
                answer = json.loads(self._send(request, seconds))
                break
            except grpc.RpcError as error:
                if not patient or error.code() not in _UNREACHABLE or time.monotonic() > deadline:
                    raise self._explain(error) from error
                time.sleep(1)
        if "input_error" in answer:
            raise InputError(answer["input_error"])
        if "run_error" in answer:
            raise RunError(answer["run_error"])
        return answer["result"]

    def _send(self, request: bytes, seconds: float) -> bytes:
        kit, key, now = self.kit, self.kit.private_key(), str(int(time.time()))
        headers = (
            (lead.KEY_HEADER, node_key(key.public_key())),
            (lead.TIME_HEADER, now),
            (
                lead.SIGNATURE_HEADER,
                key.sign(lead.signed_text(now, request), ec.ECDSA(hashes.SHA256())),
            ),
        )
        options = {
            "grpc.use_local_subchannel_pool": 1,
            "grpc.enable_http_proxy": int(kit.host != LOOPBACK),
            "grpc.max_receive_message_length": MOST_BYTES,
        }
        credentials = grpc.ssl_channel_credentials(kit.authority.read_bytes())
        with grpc.secure_channel(kit.address, credentials, list(options.items())) as channel:
            call = channel.unary_unary(f"/{lead.SERVICE}/{lead.METHOD}")
            return bytes(call(request, timeout=seconds, metadata=headers))

    def _explain(self, error: grpc.RpcError) -> Exception:
        where = f"The coordinator at {self.kit.address}"
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            return InputError(f"{where} refuses the kit of {self.kit.name}: {error.details()}.")
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            return InputError(f"{where} runs an older release, which has no leads. Upgrade it.")
        if error.code() in _UNREACHABLE:
            return UnreachableError(
                f"{where} does not answer, or its certificate is not this federation's. Check that "
                f"it is running, and that this machine may reach TCP port {self.kit.port}."
            )
        return RunError(f"{where} has trouble of its own: {error.details()}.")


def _read_upload(key: str, typed: str) -> str:
    """A run folder stands for its model."""
    path = Path(typed) / "model.safetensors" if Path(typed).is_dir() else Path(typed)
    try:
        if path.stat().st_size > _MOST_UPLOAD_BYTES:
            raise InputError(f"{path} is over {_MOST_UPLOAD_BYTES >> 20} MB, too large for {key}.")
        return base64.b64encode(path.read_bytes()).decode()
    except OSError as error:
        raise InputError(f"Cannot read {path}, which {key} names: {first_line(error)}.") from error
