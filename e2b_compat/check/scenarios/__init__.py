"""The scenarios, each named for its module and function. They expect what E2B documents."""

from e2b_compat.check.scenarios import (
    commands,
    files,
    interpreter,
    network,
    platform,
    sandbox,
    state,
    templates,
)
from e2b_compat.check.trial import Scenario

SCENARIOS: dict[str, Scenario] = {
    f"{module.__name__.rpartition('.')[2]}.{name}": function
    for module in (sandbox, commands, files, state, network, templates, interpreter, platform)
    for name, function in vars(module).items()
    if getattr(function, "__module__", None) == module.__name__ and not name.startswith("_")
}
