"""The real mmdebstrap and apt, with an Ubuntu host's keys, against a copy of Debian's indexes."""

import os
import shutil

import pytest

from engine.config import EngineConfig
from engine.host import tools
from engine.vm import requirements
from engine.vm.images import debian
from tests.support import assets, host_assets
from tests.support.loopback import serving


@pytest.fixture(autouse=True)
def archive(workspace, tmp_path, monkeypatch):
    """Serves a copy of Debian's archive. Gives its files, keyed by apt's names for them."""
    tree = host_assets.fetch()
    indexes = {path.name: path for path in tree.glob("var/lib/apt/lists/*_dists_*")}
    (tmp_path / "trusted").mkdir()
    shutil.copy(tree / "usr/share/keyrings/ubuntu-archive-keyring.gpg", tmp_path / "trusted")
    (tmp_path / "apt.conf").write_text(
        f'Dir::Etc::trustedparts "{tmp_path}/trusted"; Dir::Etc::trusted "{tmp_path}/none.gpg";\n'
    )
    monkeypatch.setenv("APT_CONFIG", str(tmp_path / "apt.conf"))

    # The copy is kept for longer than the week for which an index is valid.
    run, ageless = tools.run_contained, '--aptopt=Acquire::Check-Valid-Until "false"'
    monkeypatch.setattr(tools, "run_contained", lambda argv: run([argv[0], ageless, *argv[1:]]))

    def answer(url):
        path = indexes.get(url.removeprefix("http://").replace("/", "_"))
        return (200, "text/plain", path.read_bytes()) if path else (404, "text/plain", b"")

    with serving(answer) as port:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{port}")
        monkeypatch.delenv("no_proxy", raising=False)
        yield indexes


@pytest.mark.parametrize("gpg", ["with gpg", "without gpg"])
def test_a_tree_made_on_ubuntu_has_the_same_sources_as_one_made_on_debian(
    gpg, tmp_path, monkeypatch
):
    assert shutil.which("gpg"), "run: make test-setup"
    if gpg == "without gpg":
        (tmp_path / "gpg").symlink_to(shutil.which("false"))
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    debian.bootstrap(tmp_path / "tree", "extract", [])
    sources = (tmp_path / "tree/etc/apt/sources.list").read_text()
    assert "signed-by" not in sources
    assert sources == (host_assets.fetch() / "etc/apt/sources.list").read_text()


def keys_finding(release, tmp_path, monkeypatch):
    """What `doctor` says of a keyring that holds one Debian release's keys."""
    keys = sorted(host_assets.fetch().glob(f"usr/share/keyrings/debian-archive-{release}-*.gpg"))
    assert keys
    (tmp_path / "keyring.gpg").write_bytes(b"".join(key.read_bytes() for key in keys))
    monkeypatch.setattr(debian, "KEYRING", tmp_path / "keyring.gpg")
    findings = requirements.check_host(EngineConfig(tmp_path, assets.CACHE))
    return next(each for each in findings if each.subject.startswith("Debian's keys"))


def test_doctor_fails_the_keys_of_ubuntu_22_04(tmp_path, monkeypatch):
    level, subject, remedy = keys_finding("bullseye", tmp_path, monkeypatch)
    assert (level, subject) == (
        "failure",
        "Debian's keys (found none, needs one that signed trixie)",
    )
    assert remedy.endswith("Debian 12, Ubuntu 24.04 or later")


def test_doctor_passes_the_keys_of_ubuntu_24_04(tmp_path, monkeypatch):
    assert keys_finding("bookworm", tmp_path, monkeypatch).level == "ok"


def test_doctor_does_not_blame_the_keys_for_an_archive_that_is_down(archive, tmp_path, monkeypatch):
    archive.clear()
    level, _, remedy = keys_finding("bookworm", tmp_path, monkeypatch)
    assert level == "warning" and "cannot be tried without Debian's archive" in remedy
    assert "\n" not in remedy
