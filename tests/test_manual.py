"""The manual is true: its code runs, its commands exist and its links lead somewhere."""

import re
import shutil
import sys
import tomllib

import pytest
from manual import PAGES, ROOT, Page, check_arguments, check_script, python_commands, run


@pytest.mark.parametrize("page", [p for p in PAGES if p.script and not p.needs_peers], ids=str)
def test_python_blocks_run_and_print_what_they_show(page, tmp_path):
    check_script(page, tmp_path)


@pytest.mark.parametrize(
    ("code", "complaint"),
    [("print(2)  # prints 1", "no line is 1"), ("missing", "line 8.*NameError")],
)
def test_a_wrong_page_fails(code, complaint, tmp_path):
    path = tmp_path / "wrong.md"
    path.write_text(f"```python\npass\n```\n\n1. Then:\n\n   ```python\n   {code}\n   ```\n")
    with pytest.raises(AssertionError, match=f"(?s){complaint}"):
        check_script(Page(path), tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_to_files_and_headings(page):
    for link in page.links:
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = page.path.parent / name if name else page.path
            assert target.exists(), link
            assert not anchor or anchor in Page(target).anchors, link


def test_the_readme_leads_to_every_page():
    readme = Page(ROOT / "README.md")
    linked = {ROOT / link.partition("#")[0] for link in readme.links}
    assert not {page.path for page in PAGES} - linked - {readme.path}


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_commands_name_real_targets_extras_and_scripts(page):
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for program, *arguments in page.commands:
        if program == "make":
            assert {word for word in arguments if re.fullmatch(r"\w[\w-]*", word)} <= {*targets}
        if program == "pip":
            for extras in re.findall(r"\[([a-z,]+)\]", " ".join(arguments)):
                assert {*extras.split(",")} <= {*project["optional-dependencies"]}
        for word in [program, *arguments]:
            if word.startswith(("examples/", "tools/", "tests/", ".ci/")):
                assert (ROOT / word).exists()


@pytest.mark.parametrize(("program", "arguments"), [*python_commands("examples/")])
def test_examples_take_the_arguments_shown(program, arguments):
    if "dask" in str(program):
        pytest.importorskip("distributed")
    check_arguments(program, arguments)


def test_an_unbuilt_clone_that_hides_the_installed_copy_says_what_to_do(tmp_path):
    unbuilt = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "lstmfast", tmp_path / "lstmfast", ignore=unbuilt)
    with pytest.raises(AssertionError, match=r"ImportError: .* not compiled.*pip install -e"):
        run([sys.executable, "-S", "-c", "import lstmfast"], tmp_path)


def test_the_service_command_loads_the_model_that_its_page_saves(tmp_path):
    pytest.importorskip("gunicorn")
    page = Page(ROOT / "docs/deployment.md")
    check_script(page, tmp_path)
    # --check-config loads the application before it reads --pythonpath.
    shutil.copy(ROOT / "examples/service.py", tmp_path)
    command = next(words for words in page.commands if words[0] == "gunicorn")
    run([sys.executable, "-m", *command, "--check-config"], tmp_path)
