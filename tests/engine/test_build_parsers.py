import contextlib
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.builds.log import BuildLog
from engine.builds.plans import ImageName, expand
from engine.errors import InvalidRequest
from engine.guest.scripts import Lines

DIGEST = "@sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("text", "full"),
    [
        ("ubuntu", "docker.io/library/ubuntu:latest"),
        ("index.docker.io/oven/bun:1.2", "docker.io/oven/bun:1.2"),
        ("localhost/a", "localhost/a:latest"),
        (f"Host.test:5000/a/b__c:tag{DIGEST}", f"host.test:5000/a/b__c{DIGEST}"),
    ],
)
def test_image_names_are_read_as_docker_reads_them(text, full):
    assert str(ImageName.parse(text)) == full


@given(st.text("ab1.-_/:@ \n", max_size=20) | st.text())
def test_an_image_name_is_refused_or_has_one_safe_form(text):
    with contextlib.suppress(InvalidRequest):
        name = ImageName.parse(text)
        assert ImageName.parse(str(name)) == name
        assert str(name)[0].isalnum() and str(name).split() == [str(name)]


@settings(max_examples=50)
@given(
    st.lists(
        st.sampled_from(
            ["a", "/", "$A", "${A}", "$B", "${B:-x}", "${A:-x}", "${A:+$A}", "${B:+y}", "\\$"]
        )
    )
)
def test_variables_expand_as_in_a_shell(parts):
    value = "".join(parts)
    printed = subprocess.check_output(["/bin/sh", "-c", f'printf %s "{value}"'], env={"A": "$B"})
    assert expand(value, {"A": "$B"}) == printed.decode()


def test_an_expansion_stops_at_the_limit():
    with pytest.raises(InvalidRequest, match="over the limit"):
        expand("$A" * 50_000, {"A": "x" * 100_000})


@given(st.lists(st.text("abé", max_size=5), min_size=1), st.integers(1, 9))
def test_lines_do_not_depend_on_how_output_was_cut(lines, size):
    log, data = BuildLog(), "".join(f"{line}\n" for line in lines).encode()
    stream = Lines(log)
    for start in range(0, len(data), size):
        stream.feed(data[start : start + size])
    stream.close()
    assert [entry.message for entry in log.entries] == lines
