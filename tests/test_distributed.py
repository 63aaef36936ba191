"""Jobs of several ranks on this machine. What the ranks do and assert is in rank_scenarios.py."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import lstmfast as lf
from lstmfast.training.mpi import fair_thread_count

SCENARIOS = Path(__file__).with_name("rank_scenarios.py")
PROGRAMS = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
PATIENCE_SECONDS = 120


@pytest.fixture
def job(tmp_path):
    # Importing it would make this process a rank.
    if importlib.util.find_spec("mpi4py") is None or not shutil.which("mpiexec", path=PROGRAMS):
        pytest.skip("needs the mpich extra, or the mpi extra and an MPI")

    def run(*arguments, ranks=2, program=(SCENARIOS,)):
        environment = os.environ | {
            "PYTHONPATH": str(Path(lf.__file__).parents[1]),
            "PATH": PROGRAMS,
            # The launcher then ends its ranks, which would outlive a kill from here.
            "MPIEXEC_TIMEOUT": str(PATIENCE_SECONDS),
        }  # fmt: skip
        environment.pop("OMP_NUM_THREADS", None)
        ended = subprocess.run(
            ["mpiexec", "-n", str(ranks), sys.executable, *program, *arguments],
            stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
            cwd=tmp_path, env=environment, timeout=PATIENCE_SECONDS + 10,
        )  # fmt: skip
        assert "timed out" not in ended.stdout.lower(), ended.stdout
        return ended.returncode, ended.stdout

    return run


def test_two_ranks_train_fail_and_resume_as_one_process(job):
    status, output = job("all_that_end_well")
    assert status == 0, output


def test_three_ranks_do_too(job):
    status, output = job(
        "a_rank_without_data", "truncated_windows", "an_error_in_a_callback_reaches_all",
        "monitors_follow_the_mean_of_the_ranks_figures", "average_running_statistics", ranks=3,
    )  # fmt: skip
    assert status == 0, output


@pytest.mark.parametrize(
    ("scenario", "cause"),
    [
        ("die_of_an_error_in_fit", "OSError: the disk is on fire"),
        ("die_of_an_error_before_fit", "OSError: the disk is on fire"),
        ("die_while_the_others_wait_elsewhere", "on fire\nRank 1 failed, and the others did not"),
        ("leave_without_calling_fit", "rank 0 waited 0.2 s for the other ranks"),
    ],
)
def test_a_fault_on_one_rank_ends_the_job_and_is_named(job, scenario, cause):
    status, output = job(scenario)
    assert status != 0 and cause in output, output


def test_a_job_with_a_killed_rank_ends_and_resumes_to_the_same_bits(job):
    status, output = job("die_of_a_kill")
    assert status != 0 and "signal 9" in output, output
    status, output = job("resume_after_the_kill")
    assert status == 0, output


def test_the_example_learns(job):
    example = SCENARIOS.parents[1] / "examples" / "mpi_training.py"
    status, output = job("--epochs", "3", program=("-m", "mpi4py", example))
    assert status == 0, output
    (loss,) = re.findall(r"2 ranks: validation loss (.+)", output)
    assert float(loss) < 0.3


@pytest.mark.parametrize(
    ("neighbours", "quotas", "threads"),
    [
        ([range(8)], [], 8),
        ([range(9)] * 3, [], 3),
        ([range(2)] * 4, [], 1),
        ([range(4), range(4, 8)], [], 4),
        ([range(8), range(8), range(8, 16), range(8, 16)], [], 4),
        ([range(64)] * 2, [6.0], 3),
    ],
)
def test_ranks_on_a_machine_divide_its_cores(neighbours, quotas, threads):
    assert fair_thread_count(set(neighbours[0]), list(map(set, neighbours)), quotas) == threads


def test_without_mpi4py_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(ImportError, match="'mpi' extra"):
        lf.fit(lf.Dense(1, 1), [[1.0]], [[1.0]], comm=object())
