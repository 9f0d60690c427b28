"""What to tell a client that asks for one of E2B's own templates, which this server lacks."""

from e2b_compat.settings import BUILT_IN_TEMPLATES, OPTIONAL_TEMPLATES
from engine import TemplateMissing

_AGENTS = ("amp", "claude", "codex", "openclaw", "opencode")


def explained(error: TemplateMissing) -> str:
    name = error.name
    if name in (*BUILT_IN_TEMPLATES, *OPTIONAL_TEMPLATES):
        return (
            f"template '{name}' is built only when the operator lists it in --templates, "
            "and this server's does not"
        )
    if name in (*_AGENTS, "devcontainer") or name.startswith("e2b/"):
        example = ", as examples/shared_agent.py does" if name in _AGENTS else ""
        return (
            f"{error}: it is one of E2B's own, which do not come with this server. Build one like "
            f"it{example}, and have the operator run: e2b-compat publish YOUR-TEMPLATE {name}"
        )
    return str(error)
