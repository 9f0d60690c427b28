"""A pytest plugin that sends E2B calls to the server on this machine.

Turn it on with `pytest --e2b-compat`, or with `e2b_compat = true` in pytest's settings.
"""

import pytest

from e2b_compat.settings import UsageError
from e2b_compat.shim.discovery import configure

_HELP = "send E2B calls to the e2b-compat server on this machine"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--e2b-compat", action="store_true", help=_HELP)
    parser.addini("e2b_compat", _HELP, type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--e2b-compat") or config.getini("e2b_compat"):
        try:
            configure()
        except UsageError as error:  # Going on would send the tests to E2B itself.
            raise pytest.UsageError(f"e2b-compat: {error}") from None
