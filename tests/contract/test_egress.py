"""The red team's attempts that matter most, on every VMM. The rest are in tests/e2e/egress."""

import pytest

from tests.support.egress import ON_EVERY_VMM, assert_holds


@pytest.mark.parametrize("name", ON_EVERY_VMM)
def test_a_class_of_bypass_holds(server, internet, name):
    assert_holds(name, server, internet)
