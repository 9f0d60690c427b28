"""What the request handlers share: keys, teams, metrics and the way to each guest."""

from e2b_compat._moved import names_from

__getattr__ = names_from("e2b_compat.services.bundle", "MIGRATIONS", "Services")
