import subprocess
import sys

import pytest

from tests.support.registry import archive, entry

# In a process of its own, since unpacking changes the root. A million entries would take minutes.
UNPACK_AT_MOST_THREE = """
import sys
from envd.builder import archives
archives.MAX_ENTRIES = 3
unpacker = archives.Unpacker(sys.argv[1], layered=True)
for layer in sys.argv[2:]:
    with open(layer, "rb") as file:
        unpacker.unpack(file)
"""


@pytest.mark.parametrize(("last_layer", "refused"), [("c", False), ("cd", True)])
def test_the_limit_on_entries_spans_all_layers(tmp_path, last_layer, refused):
    root, layers = tmp_path / "root", [tmp_path / "ab", tmp_path / last_layer]
    root.mkdir()
    for layer in layers:
        layer.write_bytes(archive(*map(entry, layer.name)))
    result = subprocess.run(
        [sys.executable, "-c", UNPACK_AT_MOST_THREE, root, *layers], capture_output=True, text=True
    )
    assert ("over the limit of 3 entries" in result.stderr) == bool(result.returncode) == refused
    assert sorted(each.name for each in root.iterdir()) == ["a", "b", "c"]
