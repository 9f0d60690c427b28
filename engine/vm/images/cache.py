"""Caches build products by a hash of their inputs."""

import contextlib
import fcntl
import hashlib
import logging
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from engine.host import tools

_PROGRESS_INTERVAL_S = 15
_log = logging.getLogger(__name__)


def content_key(*inputs: str | bytes) -> str:
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def cached(cache_dir: Path, name: str, key: str, doing: str, build: Callable[[Path], None]) -> Path:
    """Return the directory that `build` filled, now or earlier. It appears whole or not at all."""
    shelf = cache_dir / name
    product, draft = shelf / key, shelf / "draft"
    if product.exists():
        return product
    cache_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
    with open(cache_dir / f"{name}.lock", "w") as lock, progress(doing):
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not product.exists():
            # Remove outdated products, and any interrupted draft.
            shutil.rmtree(shelf, ignore_errors=True)
            draft.mkdir(parents=True)
            try:
                build(draft)
                tools.run(["sync", "--file-system", draft])
                draft.rename(product)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return product


@contextlib.contextmanager
def progress(doing: str) -> Iterator[None]:
    started, done = time.monotonic(), threading.Event()

    def report() -> None:
        while not done.wait(_PROGRESS_INTERVAL_S):
            _log.info("%s: %.0f s so far", doing, time.monotonic() - started)

    _log.info("%s", doing)
    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()
    _log.info("%s: done in %.0f s", doing, time.monotonic() - started)
