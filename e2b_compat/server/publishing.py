"""Writes the client file, from which `env` and the operator's commands learn how to connect."""

from pathlib import Path

import msgspec

import engine
from e2b_compat import client_file
from e2b_compat.client_file import ClientFile


class Publisher:
    """`client` has everything but the keys, which only the API process can supply."""

    def __init__(self, data_dir: Path, client: ClientFile) -> None:
        self._path, self._client = data_dir / client_file.NAME, client
        self._written = ClientFile.read(data_dir)

    @property
    def api_key(self) -> str:
        return self._written.api_key if self._written else ""

    def publish(self, api_key: str, operator_key: str) -> None:
        client = msgspec.structs.replace(self._client, api_key=api_key, operator_key=operator_key)
        holder = self._path.stat().st_uid if self._path.exists() else None
        # A start by root alone, as from systemd, leaves the file with the user who has it.
        owner = holder or client_file.invoking_uid()
        if client != self._written or owner != holder:
            engine.write_durably(self._path, msgspec.json.encode(client), owner=owner)
            self._written = client
