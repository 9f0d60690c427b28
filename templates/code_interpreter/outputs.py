"""Translates Jupyter's messages into the lines that E2B's clients read."""

import re
import time
from typing import Any

Line = dict[str, Any]
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "text/latex": "latex",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
}


def error(name: str, value: str, traceback: str = "") -> Line:
    return {"type": "error", "name": name, "value": value, "traceback": _COLOURS.sub("", traceback)}


def translate(kind: str, content: dict[str, Any]) -> Line | None:
    if kind == "stream" and content["text"]:
        return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
    if kind == "error":
        return error(content["ename"], content["evalue"], "\n".join(content["traceback"]))
    if kind not in ("execute_result", "display_data"):
        return None
    data = content["data"]
    line = {field: data[mime] for mime, field in _FIELDS.items() if mime in data}
    text = line.get("text")
    if isinstance(text, str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        line["text"] = text[1:-1]
    extra = {mime: value for mime, value in data.items() if mime not in _FIELDS}
    return {"type": "result", "is_main_result": kind == "execute_result", "extra": extra, **line}
