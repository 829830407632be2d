"""Results on disk, each computed once however many processes want it."""

import fcntl
import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fxpils.paths import replacing


class Cache:
    """Files named after a hash of what they were computed from."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def path(self, key: Any, suffix: str) -> Path:
        return self.folder / (hashlib.sha256(repr(key).encode()).hexdigest()[:16] + suffix)

    def ensure(self, path: Path, write: Callable[[Path], Any], wait: bool = True) -> Path:
        """Write the file unless it exists. Without ``wait``, leave it to whoever is at it."""
        with path.with_suffix(".lock").open("a") as lock:  # It is released if the process dies.
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                return path
            if not path.exists():
                with replacing(path) as temporary:
                    write(temporary)
        return path

    def map[Job](self, compute: Callable[[Job], Any], jobs: Sequence[Job]) -> list[Any]:
        """Each job's result. Those that another process has begun are waited for last."""

        def ensure(job: Job, wait: bool) -> Path:
            def write(path: Path) -> None:
                text = json.dumps({"job": repr(job), "result": compute(job)})
                path.write_text(text + "\n")
                print(text, flush=True)

            return self.ensure(self.path(job, ".json"), write, wait)

        for job in jobs:
            ensure(job, wait=False)
        return [json.loads(ensure(job, wait=True).read_text())["result"] for job in jobs]
