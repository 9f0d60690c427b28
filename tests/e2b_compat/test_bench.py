"""The benchmark's rows for a cluster, as far as they need no VM."""

import os
import subprocess
import sys

import pytest

from e2b_compat.bench import cluster_scale, database
from e2b_compat.bench.cluster_scale import Size
from e2b_compat.bench.main import ROWS, choose_rows
from e2b_compat.settings import Settings, UsageError

CLUSTER_ROWS = {"cluster_create", "cluster_command", "cluster_scale"}
WITHOUT_THE_EXTRA = """
import sys
sys.modules.update(asyncpg=None, obstore=None, zstandard=None)
from e2b_compat.bench.main import choose_rows
print(choose_rows([])[1]["cluster_scale"])
"""


@pytest.fixture
def no_postgresql(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(database, "DEBIAN_HOME", tmp_path)


def test_a_full_run_leaves_out_the_rows_that_need_postgresql(no_postgresql):
    rows, left_out = choose_rows([])
    assert left_out.keys() == CLUSTER_ROWS == ROWS.keys() - rows.keys()
    assert all("PostgreSQL" in reason for reason in left_out.values())


def test_asking_for_a_row_that_needs_postgresql_is_an_error(no_postgresql):
    assert choose_rows(["list"]) == ({"list": ROWS["list"]}, {})
    with pytest.raises(UsageError, match="cluster_scale needs PostgreSQL"):
        choose_rows(["list", "cluster_scale"])


def test_debians_newest_postgresql_is_chosen(no_postgresql, tmp_path):
    for version in ("9.6", "15", "13"):
        (tmp_path / version / "bin").mkdir(parents=True)
        (tmp_path / version / "bin/initdb").touch()
    assert database.find_programs() == tmp_path / "15/bin"


def test_the_benchmark_loads_without_the_extra():
    said = subprocess.check_output([sys.executable, "-B", "-c", WITHOUT_THE_EXTRA], text=True)
    assert said == "needs this package's extra [cluster]\n"


def test_simulated_clusters_stay_steady_and_leave_nothing(postgres, workspace, monkeypatch, capfd):
    monkeypatch.setenv("PATH", str(postgres.programs), prepend=os.pathsep)
    settings = Settings(data_dir=str(workspace / "simulated"))
    timings = cluster_scale.compare(settings, Size(5, 203), Size(2, 10), 1, 1, calls=20)
    assert min(timings.measured + timings.baseline) > 0
    assert timings.extra["simulated_sandboxes_at_the_end"] == pytest.approx(203, abs=5)
    assert timings.extra["database_idle_cpu_ms_a_second"] > 0
    assert not list(workspace.glob("simulated*"))
    assert "Traceback" not in capfd.readouterr().err
