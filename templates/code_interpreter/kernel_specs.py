"""Offers the interpreter's languages as kernels of the Jupyter server. Python is there already."""

import json
from pathlib import Path

from .languages import LANGUAGES

if __name__ == "__main__":
    for name in LANGUAGES.keys() - {"python"}:
        path = Path("/usr/local/share/jupyter/kernels", name, "kernel.json")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            spec = {"argv": LANGUAGES[name].argv, "display_name": name, "language": name}
            path.write_text(json.dumps(spec))
