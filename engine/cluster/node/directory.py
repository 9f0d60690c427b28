"""Makes a data directory a node's, with its id and the cluster's keys."""

import secrets
from pathlib import Path

from engine.cluster.keyring import Keyring
from engine.errors import HostError
from engine.records import new_id
from engine.store import files
from engine.store.directory import give_to_node, is_of_node
from engine.util.certificates import make_ca
from engine.vm.images.cache import content_key

KEY_FILES = ("store.key", "secrets.key")
AUTHORITIES = "egress-ca"
BUILD_CACHE = "build-cache.db"


async def prepare_directory(data_dir: Path, keyring: Keyring, name: str) -> str:
    """Return the node's id. The caller holds `claim_directory`."""
    if not is_of_node(data_dir):
        if (data_dir / "sandboxes.db").exists():
            raise HostError(
                f"{data_dir} holds one machine's data; move that into the cluster with "
                "`e2b-compat join`, or give the node another --data-dir"
            )
        give_to_node(data_dir)
    for key_name in KEY_FILES:
        key, path = await keyring.get(key_name), data_dir / key_name
        if not path.exists():
            files.write_durably(path, key)
        elif path.read_bytes() != key:
            # In another cluster's database, everything in the store would look like garbage.
            raise HostError(f"{data_dir} belongs to another cluster than this database does")
    await _copy_authorities(data_dir, keyring)
    if not (seed := data_dir / "node-id").exists():
        files.write_durably(seed, new_id().encode())
    return content_key(seed.read_text(), name)  # Copies of one disk image must differ.


async def _copy_authorities(data_dir: Path, keyring: Keyring) -> None:
    """The marker is written at each start, so no node ever rotates the CA by itself."""
    current = await keyring.get(f"{AUTHORITIES}/current", lambda: secrets.token_hex(4).encode())
    title = f"Sandbox egress CA {current.decode()}"
    await keyring.get(f"{AUTHORITIES}/{current.decode()}.pem", lambda: make_ca(title))
    (data_dir / AUTHORITIES).mkdir(mode=0o700, exist_ok=True)
    for name, content in (await keyring.starting_with(f"{AUTHORITIES}/")).items():
        files.write_durably(data_dir / AUTHORITIES / Path(name).name, content)
