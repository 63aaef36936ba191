"""Write docs/api.md from the signatures and docstrings.

The source is read and not imported, so the text depends on neither the Python version nor the
extras that are installed.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parent.parent
# Public, but not exported by lstmfast itself.
OPTIONAL_MODULES = ("estimators", "onnx", "torch")
# Not exported, but the docstrings of what is exported refer to them.
SHARED = (
    "layers.imported.ImportedGraph",
    "layers.stacks.Recurrent",
    "optimizers.Optimizer",
    "estimators.base.RecurrentEstimator",
    "estimators.forecasting.backtest.Backtest",
)
HEADER = """\
# API reference

Written by `make docs` from the docstrings. `lstmfast.X` is `lf.X` in the other pages.
"""


def target(member: griffe.Object | griffe.Alias) -> griffe.Object:
    return member.final_target if isinstance(member, griffe.Alias) else member


def exported(module: griffe.Object) -> dict[str, griffe.Object]:
    names = sorted((str(name) for name in module.exports or ()), key=str.lower)
    return {name: target(module[name]) for name in names if not name.startswith("_")}


def signature(item: griffe.Object) -> str:
    """Names and defaults. Most annotations are `Any`, and the docstrings give the shapes."""
    if isinstance(item, griffe.Class) and "NamedTuple" in map(str, item.bases):
        fields = item.attributes.values()
        return f"({', '.join(f.name + (f'={f.value}' if f.value else '') for f in fields)})"
    if not isinstance(item, griffe.Class | griffe.Function):
        return ""
    if isinstance(item, griffe.Class) and item.bases and "__init__" not in item.all_members:
        return "(...)"  # The constructor is another library's.
    kinds, words = griffe.ParameterKind, []
    for parameter in item.parameters:
        if stars := {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind):
            words.append(stars + parameter.name)
            continue
        if parameter.kind is kinds.keyword_only and not any(w.startswith("*") for w in words):
            words.append("*")
        words.append(parameter.name + (f"={parameter.default}" if parameter.default else ""))
    return f"({', '.join(word for word in words if word != 'self')})"


def prose(item: griffe.Object) -> Iterator[str]:
    """Paragraphs of Markdown: examples are fenced, and lines like `name: meaning` become a list."""
    if not item.docstring:
        sys.exit(f"{item.path} is public, so it needs a docstring")
    for paragraph in item.docstring.value.split("\n\n"):
        if paragraph.startswith(">>>"):
            yield f"```pycon\n{paragraph}\n```"
        else:
            yield re.sub(r"^(\w+(?:, \w+)*): ", r"- `\1`: ", paragraph, flags=re.MULTILINE)


def class_details(item: griffe.Class, titles: dict[str, str]) -> Iterator[str]:
    """What the class has, and what it inherits from bases without an entry of their own."""
    bases = [base for base in item.mro() if base.path in titles]
    if bases:
        title = titles[bases[0].path]
        yield f"Derives from [{title}](#{title.lower().replace('.', '')})."
    covered = {ancestor.path for base in bases for ancestor in [base, *base.mro()]}
    owners = [item, *(base for base in item.mro() if base.path not in covered)]
    for base in owners[1:]:
        if "dataclass" in base.labels and base.docstring:
            yield from prose(base)
    for name in dict.fromkeys(name for owner in owners for name in owner.members):
        versions = [owner.members[name] for owner in owners if name in owner.members]
        member = next((version for version in versions if version.docstring), versions[0])
        is_new_method = member.is_function and not any(name in b.all_members for b in bases)
        is_public = not name.startswith("_") or (name == "__call__" and member.docstring)
        if is_public and (member.docstring or is_new_method):
            yield f"**`{item.name}.{name}{signature(target(versions[0]))}`**"
            yield from prose(target(member))


def reference() -> Iterator[str]:
    package = target(griffe.load("lstmfast", search_paths=[ROOT], allow_inspection=False))
    modules = [item for item in exported(package).values() if item.is_module]
    sections = {
        module.path: (
            prose(module),
            {f"{module.path}.{k}": v for k, v in exported(module).items() if not v.is_module},
        )
        for module in [package, *modules, *(package[name] for name in OPTIONAL_MODULES)]
    }
    shared = {package[path].name: package[path] for path in SHARED}
    sections["Shared classes"] = (iter(["Those above derive from these or return them."]), shared)
    titles = {item.path: title for _, items in sections.values() for title, item in items.items()}

    yield HEADER.rstrip()
    for heading, (introduction, items) in sections.items():
        yield f"## {heading}"
        yield from introduction
        for title, item in items.items():
            yield f"### {title}"
            yield f"`{item.name}{signature(item)}`"
            yield from prose(item)
            if isinstance(item, griffe.Class):
                yield from class_details(item, titles)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if it is out of date")
    check, page = parser.parse_args().check, ROOT / "docs/api.md"
    text = "\n\n".join(reference()) + "\n"
    if not check:
        page.write_text(text, encoding="utf-8")
    elif page.read_text(encoding="utf-8") != text:
        sys.exit("docs/api.md is out of date: run `make docs`")


if __name__ == "__main__":
    main()
