"""A site's folder travels with its request to another node, and its changes with the reply.

So the nodes share no run folder, and a worker that is cut off cannot write into it.
"""

from pathlib import Path

from fedprompt.common.files import storage

# Each file's content by its relative path, the oldest first. `None` stands for a deleted file.
Files = dict[str, bytes | None]


def read(folder: Path) -> Files:
    paths = (p for p in folder.rglob("*") if p.is_file() and p.suffix != storage.PARTIAL_SUFFIX)
    ordered = sorted(paths, key=lambda path: path.stat().st_mtime_ns)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in ordered}


def changes(folder: Path, before: Files) -> Files:
    after = read(folder)
    changed = {name: content for name, content in after.items() if before.get(name) != content}
    return changed | dict.fromkeys(before.keys() - after.keys())


def write(folder: Path, files: Files, *, durable: bool) -> None:
    """In the order in which the site wrote them, so that an interruption leaves a state of its."""
    for name, content in files.items():
        path = folder / name
        if content is None:
            path.unlink(missing_ok=True)
        else:
            for parent in (folder, path.parent):
                parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            storage.write_atomically(path, content, durable=durable)
