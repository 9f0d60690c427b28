"""Runs scenarios to make a report, and compares two reports."""

import importlib.metadata
import logging
import os
import signal
from pathlib import Path

import msgspec

from e2b_compat.check.scenarios import SCENARIOS
from e2b_compat.check.trial import Result, run
from e2b_compat.settings import UsageError
from e2b_compat.tables import print_table


class Report(msgspec.Struct):
    domain: str
    sdk: str
    results: dict[str, Result]


def check(only: list[str], *, as_json: bool) -> int:
    """Run the scenarios, print their results, and return 1 if any failed.

    If `only` is not empty, it names the scenarios or groups to run.
    """
    for variable in ("E2B_DOMAIN", "E2B_API_KEY"):
        if not os.environ.get(variable, "").strip():
            raise UsageError(
                f"{variable} is not set; for this machine's server, run: "
                "e2b-compat run -- e2b-compat check"
            )
    groups = {name: name.partition(".")[0] for name in SCENARIOS}
    if unknown := set(only) - {*groups, *groups.values()}:
        raise UsageError(f"there is no scenario {min(unknown)!r}; there are {', '.join(groups)}")
    logging.disable(logging.ERROR)  # The SDK logs each request, and each expected failure.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up on SIGTERM, as on Ctrl-C.
    report = Report(os.environ["E2B_DOMAIN"], importlib.metadata.version("e2b"), {})
    for name, group in groups.items():
        if not only or name in only or group in only:
            result = report.results[name] = run(SCENARIOS[name])
            if not as_json:
                detail = ascii(result.detail)[1:-1]
                print(f"{result.outcome:12} {name:28} {detail}".rstrip(), flush=True)
    outcomes = [result.outcome for result in report.results.values()]
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(report)).decode())
    else:
        counts = (f"{outcomes.count(each)} {each}" for each in ("pass", "fail", "unsupported"))
        print(f"{report.domain} with e2b {report.sdk}: {', '.join(counts)}")
    return int("fail" in outcomes)


def compare(first: Path, second: Path, *, as_json: bool) -> int:
    """Print the differences between two reports. Return 1 if there are any, as diff does."""
    a, b = _read(first), _read(second)
    names, rows = {**a.results, **b.results}, []
    for name in names:
        results = [report.results.get(name) for report in (a, b)]
        one, other = (each.outcome if each else "not run" for each in results)
        if one != other:
            detail = "; ".join(each.detail for each in results if each and each.detail)
            rows.append({"scenario": name, "a": one, "b": other, "detail": detail})
    if as_json:
        print(msgspec.json.encode(rows).decode())
    else:
        print(f"A is {a.domain} with e2b {a.sdk}; B is {b.domain} with e2b {b.sdk}")
        if rows:
            print_table(rows)
        print(f"{len(rows)} of {len(names)} scenarios differ")
    return int(bool(rows))


def _read(path: Path) -> Report:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Report)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not the output of `check --json`: {error}") from None
