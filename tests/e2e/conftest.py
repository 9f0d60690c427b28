import secrets

import pytest

from tests.support.clients import operate


@pytest.fixture
def team(server):
    """Creates a team, and yields its name and API key."""
    name, operator = f"team-{secrets.token_hex(3)}", {"X-API-Key": server.operator_key}
    operate(server, "teams", "create", name)
    yield name, operate(server, "keys", "create", "--team", name).strip()
    if not server.running:
        server.start()
    deleted = server.request("DELETE", f"/operator/teams/{name}?force=true", headers=operator)
    assert deleted.status_code in (204, 404), deleted.text
