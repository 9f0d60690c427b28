"""Ports, egress policy and secrets. Sandboxes fetch example.com and example.org."""

import urllib.error
import urllib.request
from typing import Any

from e2b_compat.check.trial import PATIENCE_S, Trial, Unsupported, expect, output, sdk, until

_SITES = ("example.com", "example.org")


def ports(trial: Trial) -> None:
    url = _serve(trial.sandbox())
    until("the page", lambda: _fetch(url) == "a page")


def private_ports(trial: Trial) -> None:
    sandbox = trial.sandbox(network={"allow_public_traffic": False})
    url, token = _serve(sandbox), {"e2b-traffic-access-token": sandbox.traffic_access_token}
    until("the page", lambda: _fetch(url, token) == "a page")
    expect("a request without the token", _fetch(url), 403)


def no_internet(trial: Trial) -> None:
    _require_internet(trial)
    expect("what is reached", _reached(trial.sandbox(allow_internet_access=False)), [])


def allow_list(trial: Trial) -> None:
    def only(site: str) -> dict[str, list[str]]:
        return {"allow_out": [site], "deny_out": ["0.0.0.0/0"]}

    _require_internet(trial)
    sandbox = trial.sandbox(network=only(_SITES[0]))
    expect("what is reached", _reached(sandbox), [_SITES[0]])
    sdk("update_network", root=sandbox)(only(_SITES[1]))
    expect("what is reached after an update", _reached(sandbox), [_SITES[1]])


def secrets(trial: Trial) -> None:
    store = sdk("Secret")
    made = store.create(trial.name, "first", metadata={"key": "value"})
    trial.callback(store.destroy, trial.name)
    expect("the version after an update", store.update(trial.name, "second").version, 2)
    expect("the metadata", store.get_info(trial.name).metadata, {"key": "value"})
    expect("the list", bool(store.list(limit=1).next_items()))
    rule = {"transform": {"headers": {"X-Key": store.fill(made)}}}
    trial.sandbox(
        network={"allow_out": [_SITES[0]], "deny_out": ["0.0.0.0/0"], "rules": {_SITES[0]: [rule]}}
    ).kill()
    expect(
        "destroy, then exists", (store.destroy(trial.name), store.exists(trial.name)), (True, False)
    )


def _serve(sandbox: Any) -> str:
    sandbox.files.write("index.html", "a page")
    sandbox.commands.run("python3 -m http.server 8000", background=True, timeout=0).disconnect()
    return f"https://{sandbox.get_host(8000)}/"


def _fetch(url: str, headers: dict[str, str] | None = None) -> str | int:
    try:
        request = urllib.request.Request(url, headers=headers or {})
        with urllib.request.urlopen(request, timeout=PATIENCE_S) as reply:
            return str(reply.read().decode())
    except urllib.error.HTTPError as error:
        return error.code


def _reached(sandbox: Any) -> list[str]:
    attempts = (f"curl -fso /dev/null -m 20 http://{site}/ && echo {site}" for site in _SITES)
    return output(sandbox, "; ".join([*attempts, "true"])).split()


def _require_internet(trial: Trial) -> None:
    if _reached(trial.sandbox()) != list(_SITES):
        raise Unsupported(f"a sandbox with no policy does not reach {' and '.join(_SITES)}")
