"""What the API layer stores, for fronts that share PostgreSQL and keep nothing themselves."""

from e2b_compat.cluster.shared.assembly import open_services
from e2b_compat.cluster.shared.importing import import_api
from e2b_compat.cluster.shared.schema import migrate_api

__all__ = ["import_api", "migrate_api", "open_services"]
