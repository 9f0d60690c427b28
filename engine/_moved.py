"""Keeps the modules, names and keyword arguments of earlier releases working.

Our own code uses only the new ones. `engine/__init__.py` imports this module last.
"""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

# All of these are relative to `engine`. A package moves with every module that is still in it.
_MODULES = {
    "architecture": "host.architecture",
    "bare": "vm.bare",
    "booting": "templates.booting",
    "buffering": "util.buffering",
    "builds": "templates.builds",
    "built_ins": "templates.built_ins",
    "catalog": "templates.catalog",
    "certificates": "util.certificates",
    "disk_guard": "sandboxes.disk_guard",
    "failpoints": "util.failpoints",
    "fleet": "vm.machines",
    "guest.rituals": "guest.handshake",
    "hop_by_hop": "util.hop_by_hop",
    "images": "vm.images",
    "images.recipes": "templates.recipes",
    "machine": "vm.machine",
    "memory": "vm.memory",
    "nonblocking": "util.nonblocking",
    "pool": "vm.pool",
    "quotas": "sandboxes.quotas",
    "requirements": "vm.requirements",
    "restart": "sandboxes.recovery",
    "roster": "sandboxes.index",
    "sandbox": "sandboxes.sandbox",
    "sharing": "templates.sharing",
    "tasks": "util.tasks",
    "transitions": "sandboxes.transitions",
    "usage": "sandboxes.usage",
    "vault": "egress.vault",
    "vmm": "vm.drivers",
    "workshop": "templates.build_vm",
    "writes": "vm.writes",
}
_NAMES = {
    "fleet.Fleet": "vm.machines.Machines",
    "host.firewall.OutputFilter": "egress.output_filter.OutputFilter",
    "host.gateway_process.give_up_rights": "host.confinement.give_up_rights",
    "machine.is_out_of_space": "errors.is_out_of_space",
    "records.Furnishing": "records.BootSetup",
    "roster.Roster": "sandboxes.index.SandboxIndex",
    "sandboxes.Sandboxes": "sandboxes.service.Sandboxes",
    "sandboxes.SavedUnresponsive": "errors.SavedUnresponsive",
    "sandboxes.Spawns": "sandboxes.service.Spawns",
    "workshop.Bench": "templates.build_vm.BuildVm",
    "workshop.Workshop": "templates.build_vm.BuildVms",
}
_ATTRIBUTES = {
    "builds.job.Job.bench": "vm",
    "builds.stack.Stack.bench": "vm",
    "machine.Machine.enclosure": "_enclosure",
    "transitions.Transitions.roster": "index",
    "workshop.Workshop.fleet": "machines",
}
_METHODS = {"workshop.Workshop.bench": "open"}
_KEYWORDS = {"bench": "vm", "fleet": "machines", "roster": "index", "workshop": "build_vms"}
_WITH_OLD_KEYWORDS = (
    "booting.Booter.__init__",
    "booting.Booter.boot",
    "builds.service.Builds.__init__",
    "builds.stack.Stack.__init__",
    "disk_guard.DiskGuard.__init__",
    "pool.Pool.__init__",
    "quotas.Quotas.__init__",
    "restart.recover",
    "sharing.Sharing.__init__",
    "transitions.Transitions.__init__",
    "workshop.Bench.__init__",
    "workshop.Workshop.__init__",
)


def _find(path: str) -> Any:
    return functools.reduce(getattr, filter(None, path.split(".")), sys.modules["engine"])


def _assign(path: str, value: object) -> None:
    holder, _, name = path.rpartition(".")
    setattr(_find(holder), name, value)


def _alias_module(old: str, new: str) -> None:
    module = sys.modules[f"engine.{old}"] = importlib.import_module(f"engine.{new}")
    _assign(old, module)
    for child in pkgutil.iter_modules(getattr(module, "__path__", ())):
        _alias_module(f"{old}.{child.name}", f"{new}.{child.name}")


def _forwarding_to(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, new: setattr(self, name, new))


def _taking_old_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        renamed = {_KEYWORDS.get(name, name): value for name, value in keywords.items()}
        return function(*arguments, **renamed)

    vars(call)["old_keywords"] = _KEYWORDS
    return call


def _restore() -> None:
    for old, new in _MODULES.items():
        _alias_module(old, new)
    for old, new in _NAMES.items():
        _assign(old, _find(new))
    for old, new in _ATTRIBUTES.items():
        _assign(old, _forwarding_to(new))
    for old, new in _METHODS.items():
        _assign(old, _find(f"{old.rpartition('.')[0]}.{new}"))
    for path in _WITH_OLD_KEYWORDS:
        _assign(path, _taking_old_keywords(_find(path)))


_restore()
