"""The pages and commands of the manual that need other frameworks."""

import pytest
from manual import PAGES, check_arguments, check_script, python_commands

pytestmark = pytest.mark.peer


@pytest.mark.parametrize("page", [page for page in PAGES if page.needs_peers], ids=str)
def test_python_blocks_run_and_print_what_they_show(page, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    check_script(page, tmp_path)


@pytest.mark.parametrize(("program", "arguments"), [*python_commands("bench")])
def test_benchmarks_take_the_arguments_shown(program, arguments):
    pytest.importorskip("torch")
    check_arguments(program, arguments)
