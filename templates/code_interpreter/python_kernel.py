"""IPython's kernel, with the extra representations that E2B's clients expect."""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import orjson
from ipykernel.kernelapp import IPKernelApp
from IPython.display import display


def extras(value: object) -> dict[str, object]:
    """Return the extra representations of `value`, by MIME type.

    Any that cannot be made into JSON is left out, and the value's other forms still arrive.
    """
    pandas, figures = sys.modules.get("pandas"), sys.modules.get("matplotlib.figure")
    with contextlib.suppress(Exception):
        if isinstance(value, list | dict):
            return {"application/json": _plain(value)}
        if pandas and isinstance(value, pandas.DataFrame):
            columns = {
                name if isinstance(name, str | int) else str(name): column.tolist()
                for name, column in value.items()
            }
            return {"e2b/data": _plain(columns, _cell)}
        if figures and isinstance(value, figures.Figure):
            from e2b_charts import chart_figure_to_dict

            return {"e2b/chart": _plain(chart_figure_to_dict(value), _cell)}
    return {}


def _plain(value: object, fallback: Any = None) -> object:
    options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
    return orjson.loads(orjson.dumps(value, fallback, options))


def _cell(value: Any) -> object:
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _add_extras(formatter: Any) -> None:
    standard = formatter.format

    def format_with_extras(value: object, *arguments: Any, **options: Any) -> Any:
        data, metadata = standard(value, *arguments, **options)
        return ({**extras(value), **data} if data else data), metadata

    formatter.format = format_with_extras
    formatter.formatters["text/plain"].max_seq_length = 0


def _show_saved_images(module: ModuleType) -> None:
    save = module.Image.save

    @functools.wraps(save)
    def save_and_show(image: Any, target: object, *arguments: Any, **options: Any) -> None:
        save(image, target, *arguments, **options)
        if isinstance(target, str):
            display(image)  # type: ignore[no-untyped-call]

    module.Image.save = save_and_show


class _PillowHook(importlib.abc.MetaPathFinder):
    """Patches Pillow when it is first imported, so that a kernel need not load it to start."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "PIL.Image" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                _show_saved_images(module)

            spec.loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec


if __name__ == "__main__":
    sys.meta_path.insert(0, _PillowHook())
    # Each sandbox would otherwise write to a copy of the same history database.
    options = ["--InteractiveShell.colors=nocolor", "--HistoryManager.enabled=False"]
    app: Any = IPKernelApp.instance()
    app.initialize([*sys.argv[1:], *options])
    _add_extras(app.shell.display_formatter)
    os.environ.setdefault("PIP_ROOT_USER_ACTION", "ignore")
    app.start()
