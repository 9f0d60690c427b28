"""The current kernel, runtime drive and VMM programs, copied to where they can be hard-linked."""

import hashlib
import shutil
from collections.abc import Mapping
from pathlib import Path

import msgspec

from engine.store import files
from engine.store.seals import Seal, SealedFile, check_file, seal_file


def import_parts(store_root: Path, sources: Mapping[str, Path]) -> dict[str, SealedFile]:
    """Copy the parts into the store and seal them, unless they are there already.

    This call blocks. Older parts are deleted, since checkpoints and VMs hold links of their own.
    """
    stamps = [
        (name, path.stat().st_size, path.stat().st_mtime_ns)
        for name, path in sorted(sources.items())
    ]
    root = store_root / "parts"
    directory = root / hashlib.sha256(msgspec.json.encode(stamps)).hexdigest()[:20]
    index = directory / "seals.json"
    try:
        seals = msgspec.json.decode(index.read_bytes(), type=dict[str, Seal])
        seals = {name: check_file(directory / name, seals[name]) for name in sources}
    except (FileNotFoundError, ValueError, KeyError, msgspec.MsgspecError):
        shutil.rmtree(root, ignore_errors=True)
        directory.mkdir(parents=True, mode=0o700)
        seals = {}
        for name, source in sources.items():
            files.clone(source, directory / name)
            seals[name] = seal_file(directory / name, mode=0o555)
        files.write_durably(index, msgspec.json.encode(seals))
    return {name: SealedFile(directory / name, seal) for name, seal in seals.items()}
