"""A site's own state on its own disk: one snapshot for each study and round."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from fedprompt.common import migrations
from fedprompt.common.errors import DamagedError
from fedprompt.common.files import storage
from fedprompt.common.files.storage import Arrays
from fedprompt.common.queries.training import TrainReply
from fedprompt.common.wire.messages import HeldOut


@dataclass(frozen=True)
class Snapshot:
    prompts: Arrays
    memory: Arrays
    # What was asked and answered, so that a repeated request gets the same reply.
    query_digest: str
    reply: TrainReply
    upload: Arrays


def model_path(study_folder: Path, is_personal: bool) -> Path:
    """Where a real site keeps the latest models of one study."""
    return study_folder / ("personal.safetensors" if is_personal else "model.safetensors")


def outputs_path(study_folder: Path, part: HeldOut) -> Path:
    """Where a site keeps the finished model's outputs for each of that part's images."""
    return study_folder / ("cases.safetensors" if part == "test" else "validation.safetensors")


def outputs_digest(number: int, names: Iterable[str]) -> str:
    """Stored with such outputs, to tell which round and which images they are of."""
    return hashlib.sha256(json.dumps([number, [*names]]).encode()).hexdigest()


class Snapshots:
    def __init__(self, state_folder: Path, study_id: str) -> None:
        self.folder = state_folder / study_id

    def rounds(self) -> tuple[int, ...]:
        files = filter(_if_sound, list(self.folder.glob("round-*.safetensors")))
        return tuple(sorted(int(file.stem.removeprefix("round-")) for file in files))

    def has(self, server_round: int) -> bool:
        return self._path(server_round).exists()

    def read(self, server_round: int) -> Snapshot:
        return _read(self._path(server_round))

    def answered(self, query_digest: str, server_round: int, base_round: int) -> Snapshot | None:
        """What this very request got before. It becomes the round's snapshot again."""
        latest = _if_sound(self._path(server_round))
        if latest and latest.query_digest == query_digest:
            return latest
        if latest and latest.query_digest == migrations.ANY_QUERY and latest.reply.epsilon:
            self.write(replace(latest, query_digest=query_digest), base_round)
        if earlier := _if_sound(self._private_path(query_digest)):
            self.write(earlier, base_round)
        return earlier

    def write(self, snapshot: Snapshot, base_round: int) -> None:
        """Keeps the snapshot that it grew from as well: the coordinator may not accept this one."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        arrays = (
            storage.prefixed("prompts", snapshot.prompts)
            | storage.prefixed("memory", snapshot.memory)
            | storage.prefixed("upload", snapshot.upload)
        )
        header = {"query_digest": snapshot.query_digest, "reply": snapshot.reply.model_dump()}
        if snapshot.reply.epsilon is not None:
            # Noise cannot be drawn again, so a private reply is kept when later ones replace it.
            storage.write_tensors(
                self._private_path(snapshot.query_digest), arrays, header, migrations.SNAPSHOT
            )
        path = self._path(snapshot.reply.round)
        storage.write_tensors(path, arrays, header, migrations.SNAPSHOT)
        for other in self.folder.glob("round-*.safetensors"):
            if other not in (path, self._path(base_round)):
                other.unlink(missing_ok=True)

    def _path(self, server_round: int) -> Path:
        return self.folder / f"round-{server_round}.safetensors"

    def _private_path(self, query_digest: str) -> Path:
        return self.folder / f"reply-{query_digest}.safetensors"


def sent_size(state_folder: Path, study_id: str) -> int | None:
    """The size that a study's latest stored reply with noise has stated, if there is one."""
    snapshots = Snapshots(state_folder, study_id)
    replies = [snapshots.read(number).reply.model_dump() for number in snapshots.rounds()[::-1]]
    for path in sorted(snapshots.folder.glob("sums-*.safetensors")):
        replies.append(storage.read_tensors(path, migrations.SENT_SUMS)[1]["reply"])
    return next((reply["examples"] for reply in replies if reply["epsilon"] is not None), None)


def _if_sound(path: Path) -> Snapshot | None:
    """A damaged one is set aside. Its round is trained again, or the site starts as a new one."""
    try:
        return _read(path) if path.exists() else None
    except (DamagedError, KeyError, ValueError):
        storage.set_aside(path)
        return None


def _read(path: Path) -> Snapshot:
    arrays, header = storage.read_tensors(path, migrations.SNAPSHOT)
    return Snapshot(
        prompts=storage.under("prompts", arrays),
        memory=storage.under("memory", arrays),
        query_digest=header["query_digest"],
        reply=TrainReply.model_validate(header["reply"]),
        upload=storage.under("upload", arrays),
    )
