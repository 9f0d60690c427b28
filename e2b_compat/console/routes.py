"""The console's own routes. They only read, and they serve no other client."""

from e2b_compat.console import family, listing, overviews, sandbox, timeline
from e2b_compat.control.routes import Handler

CONSOLE_ROUTES: list[tuple[str, str, Handler]] = [
    ("GET", "/console/sandboxes", listing.list_sandboxes),
    ("GET", "/console/sandboxes/{sandbox}", sandbox.describe),
    ("GET", "/console/sandboxes/{sandbox}/policy", sandbox.policy),
    ("GET", "/console/sandboxes/{sandbox}/timeline", timeline.list_entries),
    ("GET", "/console/sandboxes/{sandbox}/refusals", timeline.list_refusals),
    ("GET", "/console/sandboxes/{sandbox}/family", family.tree),
    ("GET", "/console/builds", overviews.builds),
    ("GET", "/console/teams", overviews.teams),
    ("GET", "/console/usage.csv", overviews.usage_csv),
    ("GET", "/console/failed-creates", overviews.failed_creates),
    ("GET", "/console/gaps", overviews.gaps),
]
