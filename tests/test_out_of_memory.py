"""Without memory a call raises MemoryError and changes nothing, and the process goes on."""

import processes
import pytest
import starved

pytestmark = processes.needs_linux


@pytest.mark.parametrize("threads", [1, 3])
def test_every_path_fails_cleanly_until_it_has_room(threads):
    starved.run("starved.starve_each", threads)


def test_a_team_whose_threads_cannot_start_leaves_the_work_to_its_caller():
    starved.run("starved.start_teams_without_room_for_stacks")


def test_idle_workspace_is_given_up_before_a_call_fails():
    starved.run("starved.reuse_idle_workspace")


@pytest.mark.parametrize(
    ("variable", "size"),
    [("OMP_STACKSIZE", "512M"), ("OMP_STACKSIZE", " 1 g"), ("GOMP_STACKSIZE", "524288")],
)
def test_a_call_runs_alone_if_the_stacks_that_openmp_would_take_do_not_fit(variable, size):
    starved.run("starved.start_a_team_with_stacks_beyond_the_cap", **{variable: size})
