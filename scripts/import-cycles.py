#!/usr/bin/env python3
"""Fails if the files of a crate, or its folders, import each other in a cycle.

Cargo rules cycles out between crates, but not between modules. A name counts as imported from the
file that defines it, so a re-export in a `mod.rs` is no dependency. Tests are left out.
"""

import graphlib
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

Module = tuple[str, ...]

NOT_CODE = re.compile(
    r'//[^\n]*|\'"\'|"(?:\\.|[^"\\])*"|^#\[cfg\(test\)\]\nmod \w+ \{.*',
    re.DOTALL | re.MULTILINE,
)
USE = re.compile(r"\b(pub(?:\([\w: ]+\))? )?use ([^;]+);")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")


def expand(tree: str) -> Iterator[str]:
    """Yields `a::b` and `a::c` for `a::{b, c}`."""
    group = re.search(r"([\w:]*)\{([^{}]*)\}", tree)
    if not group:
        yield from filter(None, map(str.strip, tree.split(",")))
        return
    paths = ",".join(group[1] + path for path in expand(group[2]))
    yield from expand(tree[: group.start()] + paths + tree[group.end() :])


@dataclass
class File:
    """The names that one file imports, and the paths that it depends on."""

    imports: dict[str, str]
    paths: list[str]

    @staticmethod
    def read(path: Path) -> "File":
        text = NOT_CODE.sub("", path.read_text())
        code = USE.sub("", text)
        file = File({}, PATH.findall(code))
        for is_public, tree in USE.findall(text):
            for item in expand(tree):
                target, _, alias = item.replace("::self", "").partition(" as ")
                name = alias or target.split("::")[-1]
                file.imports[name] = target
                if not is_public or re.search(rf"\b{re.escape(name)}\b", code):
                    file.paths.append(target)
        return file


def resolve(files: dict[Module, File], module: Module, path: list[str]) -> Module:
    """The module that defines what `path` names inside `module`."""
    for place, name in enumerate(path):
        imported = files[module].imports.get(name, name).split("::")
        if name == "crate":
            module = ()
        elif name == "super":
            module = module[:-1]
        elif (*module, name) in files:
            module = (*module, name)
        elif imported[0] != name:
            return resolve(files, module, imported + path[place + 1 :])
        elif name != "self":
            break
    return module


def cycles(source: Path) -> Iterator[str]:
    """Yields a cycle between files if there is one, and one between sibling modules."""
    files: dict[Module, File] = {}
    for path in source.rglob("*.rs"):
        module = path.relative_to(source).with_suffix("").parts
        if not {"tests", "bin"} & set(module):
            files[module[:-1] if module[-1] in ("mod", "lib", "main") else module] = (
                File.read(path)
            )
    by_file: dict[Module, set[Module]] = defaultdict(set)
    by_sibling: dict[Module, set[Module]] = defaultdict(set)
    for module, file in files.items():
        for target in {
            resolve(files, module, path.split("::")) for path in file.paths
        } - {module}:
            by_file[module].add(target)
            for depth, (ours, theirs) in enumerate(zip(module, target), start=1):
                if ours != theirs:
                    by_sibling[module[:depth]].add(target[:depth])
                    break
    for graph in (by_file, by_sibling):
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            names = ("::".join(module) or "crate" for module in reversed(error.args[1]))
            yield f"{source}: import cycle: {' -> '.join(names)}"


if __name__ == "__main__":
    sys.exit(
        "\n".join(cycle for source in sys.argv[1:] for cycle in cycles(Path(source)))
        or 0
    )
