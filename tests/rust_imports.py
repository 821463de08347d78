"""Finds which Rust file imports from which, by following `use` through re-exports."""

import re
from collections.abc import Iterator
from pathlib import Path

Module = tuple[str, ...]

_USE = re.compile(r"^ *(pub(?:\(\w+\))? )?use ([^;]+);", re.MULTILINE)
_INLINE_PATH = re.compile(r"\b(?:crate|super)(?:::\w+)+")
_TEST_MODULES = {"tests", "models"}


def _paths(tree: str) -> Iterator[Module]:
    """`a::{b, c::d}` gives `(a, b)` and `(a, c, d)`."""
    prefixes: list[Module] = [()]
    for text, delimiter in re.findall(r"([^{},]*)([{},]|$)", re.sub(r" as \w+", "", tree)):
        path = prefixes[-1] + tuple(re.findall(r"\w+", text))
        if delimiter == "{":
            prefixes.append(path)
        elif text.strip():
            yield path[:-1] if path[-1] == "self" else path
        if delimiter == "}":
            prefixes.pop()


def imports(source: Path) -> dict[Module, set[Module]]:
    """For each module under a crate's `src`, the modules that define what it uses. Tests are left
    out, and a re-export alone is no use."""
    code = {}
    for file in source.rglob("*.rs"):
        module = file.relative_to(source).with_suffix("").parts
        if not _TEST_MODULES & set(module):
            text = re.sub("//.*", "", re.split(r"\nmod tests \{", file.read_text())[0])
            code[module[:-1] if module[-1] in ("mod", "lib") else module] = text

    def absolute(path: Module, here: Module) -> Module | None:
        """None for a path into another crate."""
        if path[0] == "crate":
            return path[1:]
        if path[0] == "super":
            levels = path.count("super")
            return here[:-levels] + path[levels:]
        return here + path if here + path[:1] in code else None

    names: dict[Module, dict[str, Module | None]] = {module: {} for module in code}
    used: dict[Module, list[Module | None]] = {}
    for module, text in code.items():
        body = _USE.sub("", text)
        inline = _INLINE_PATH.findall(body)
        used[module] = [absolute(tuple(path.split("::")), module) for path in inline]
        for is_public, tree in _USE.findall(text):
            for path in _paths(tree):
                names[module][path[-1]] = absolute(path, module)
                if not is_public or re.search(rf"\b{path[-1]}\b", body):
                    used[module].append(absolute(path, module))

    def definition(path: Module | None) -> Module | None:
        if path is None:
            return None
        module = max((path[:end] for end in range(len(path) + 1) if path[:end] in code), key=len)
        name = path[len(module) :][:1]
        source = names[module].get(name[0], path) if name else path
        return module if source in (path, module + name) else definition(source)

    return {
        module: {it for it in map(definition, paths) if it is not None and it != module}
        for module, paths in used.items()
    }


def by_folder(graph: dict[Module, set[Module]]) -> dict[Module, dict[str, set[str]]]:
    """For each folder, which of its files and subfolders imports from which. Its own `mod.rs` is
    called `mod`."""
    folders: dict[Module, dict[str, set[str]]] = {}
    for user, providers in graph.items():
        for provider in providers:
            ends = (*user, "mod"), (*provider, "mod")
            depth = next(it for it, (a, b) in enumerate(zip(*ends, strict=False)) if a != b)
            entries = folders.setdefault(user[:depth], {})
            entries.setdefault(ends[0][depth], set()).add(ends[1][depth])
    return folders
