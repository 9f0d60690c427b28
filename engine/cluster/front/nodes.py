"""What the operator does with nodes."""

from engine.cluster.front.roster import Roster
from engine.cluster.members import Member, Wish
from engine.cluster.postgres import Postgres
from engine.errors import InvalidRequest, NotFound


class Nodes:
    """A node is named by its name or its id. A replaced disk leaves two nodes with one name."""

    def __init__(self, database: Postgres, roster: Roster) -> None:
        self._database, self._roster = database, roster

    def last_known(self) -> list[Member]:
        return list(self._roster.by_id.values())

    async def current(self) -> list[Member]:
        await self._roster.refresh()
        return self.last_known()

    async def set_wish(self, name: str, wish: Wish) -> list[Member]:
        ids = [each.id for each in await self._named(name)]
        await self._database.value("UPDATE nodes SET wish = $2 WHERE id = ANY ($1)", ids, wish)
        return await self._named(name)

    async def remove(self, name: str) -> None:
        """Give a silent node up now. Whatever runs on it is lost."""
        if not (ids := [each.id for each in await self._named(name) if not each.is_heard]):
            raise InvalidRequest(f"the node {name!r} is in service; drain it and stop it first")
        async with self._database.transaction() as db:
            await db.execute("DELETE FROM leases WHERE node = ANY ($1)", ids)
            await db.execute("DELETE FROM nodes WHERE id = ANY ($1)", ids)

    async def _named(self, name: str) -> list[Member]:
        if found := [each for each in await self.current() if name in (each.name, each.id)]:
            return found
        raise NotFound(f"there is no node {name[:100]!r}; `e2b-compat nodes list` shows them")
