"""What the services need of a database. On one machine it is `engine.Database`."""

from collections.abc import Sequence
from typing import Any, Protocol

Statement = tuple[str, Sequence[object]]


class Sql(Protocol):
    async def read(self, sql: str, *parameters: object) -> list[Any]: ...

    async def write(self, *statements: Statement) -> None:
        """Run the statements as one transaction."""

    async def close(self) -> None: ...
