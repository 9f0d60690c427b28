import contextlib
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import InvalidRequest
from engine.guest.scripts import Lines
from engine.templates.builds.log import BuildLog
from engine.templates.builds.plans import ImageName, expand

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


NAMES = st.sampled_from(["A", "EMPTY", "UNSET"])
PATTERNS = st.lists(st.sampled_from(["a", "b", ".", "*", "?", "\\*"]), min_size=1, max_size=4).map(
    "".join
)
PLAIN = st.sampled_from(["a", "/", ":", "\\$", "${A}", "$A.", "$UNSET."])
PATTERNED = st.builds("${{A{}{}}}".format, st.sampled_from(["#", "##", "%", "%%"]), PATTERNS)
REPLACING = st.builds("${{A{}{}/x}}".format, st.sampled_from(["/", "//"]), PATTERNS)
WORDS = st.recursive(
    PLAIN | PATTERNED | REPLACING,
    lambda words: (
        st.lists(words, max_size=3).map("".join)
        | st.builds("${{{}{}{}}}".format, NAMES, st.sampled_from([":-", "-", ":+", "+"]), words)
    ),
    max_leaves=6,
)


@settings(max_examples=300)
@given(WORDS, st.text("ab.*$", min_size=1, max_size=8))
def test_variables_expand_as_in_a_shell(word, value):
    variables = {"A": value, "EMPTY": ""}
    printed = subprocess.check_output(["/bin/bash", "-c", f'printf %s "{word}"'], env=variables)
    assert expand(word, variables) == printed.decode()


@given(st.text("${}:-+?#%/\\*A", max_size=12))
def test_any_text_is_expanded_or_refused(text):
    with contextlib.suppress(InvalidRequest):
        assert expand(text, {"A": "a"}) == text or "$" in text


def test_what_is_no_substitution_stays_and_a_demanded_variable_is_named():
    for text in ("$(id) $1 $$ a}/\\n\\\\", "${a.b}", "${A:-x", "${"):
        assert expand(text, {"A": "a"}) == text
    assert expand("${A?}${EMPTY?}${A//\\//\\}}", {"A": "a/", "EMPTY": ""}) == "a/a}"
    with pytest.raises(InvalidRequest, match="EMPTY: give it"):
        expand("${EMPTY:?give it}", {"EMPTY": ""})


@pytest.mark.parametrize(
    "text",
    [
        "$A" * 50_000,
        "${B-" * 20_000 + "$A" + "}" * 20_000,
        "${A#*y}" * 9999,
        "${A//x/$A}",
        "${A#$A}",
    ],
    ids=len,
)
def test_an_expansion_stops_at_the_limit(text):
    with pytest.raises(InvalidRequest, match="over the limit"):
        expand(text, {"A": "x" * 100_000})


@given(st.lists(st.text("abé", max_size=5), min_size=1), st.integers(1, 9))
def test_lines_do_not_depend_on_how_output_was_cut(lines, size):
    log, data = BuildLog(), "".join(f"{line}\n" for line in lines).encode()
    stream = Lines(log)
    for start in range(0, len(data), size):
        stream.feed(data[start : start + size])
    stream.close()
    assert [entry.message for entry in log.entries] == lines
