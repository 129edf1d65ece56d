"""The rules of docs/contributing.md, checked against the source."""

import ast
import graphlib
import importlib.util
import inspect
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import transformers

import hf_ppo_ext
from tests.support.processes import ROOT

PACKAGE = Path(hf_ppo_ext.__file__).parent
PAGE = (ROOT / "docs/contributing.md").read_text("utf-8")
TREES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
}


def section(title):
    return PAGE.split(f"## {title}\n")[1].split("\n## ")[0]


def imports(module):
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            for alias in node.names:
                candidates = (f"{source}.{alias.name}", f"{source}.__init__")
                yield next((name for name in candidates if name in TREES), source)


def test_imports_go_only_to_earlier_layers_and_close_no_cycle():
    layers = re.findall(r"^\| `(\w+)(?:/|\.py)`", section("Layers"), re.MULTILINE)
    layers.insert(layers.index("cli"), "__init__")
    graph = {module: {name for name in imports(module) if name in TREES} for module in TREES}
    upward = [
        (module, name)
        for module, names in graph.items()
        for name in names
        if layers.index(name.split(".")[1]) > layers.index(module.split(".")[1])
    ]
    assert not upward and any(graph.values())
    graphlib.TopologicalSorter(graph).prepare()


def test_every_imported_package_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    requirements = [
        *project["dependencies"],
        *(r for extra in project["optional-dependencies"].values() for r in extra),
    ]
    declared = {re.match(r"[\w-]+", requirement)[0].lower().replace("-", "_") for requirement in requirements}
    imported = {name.split(".")[0] for module in TREES for name in imports(module)} - sys.stdlib_module_names
    owners = packages_distributions()
    assert not {name for name in imported if owners.get(name, [name])[0].lower().replace("-", "_") not in declared}


def test_trainers_private_members_are_used_in_one_folder_and_listed():
    private = set(re.findall(r"(?:self\.|def )(_[a-z]\w*)", inspect.getsource(transformers.Trainer)))
    used = {
        (module.split(".")[1], name)
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if (name := getattr(node, "attr", None) or getattr(node, "name", None)) in private
    }
    assert {folder for folder, _ in used} == {"trainer"}
    assert {name for _, name in used} == set(re.findall(r"`(_\w+)`", section("Inside Trainer's loop")))


def test_the_public_api_is_documented():
    reference = (ROOT / "docs/api.md").read_text("utf-8")
    for name in hf_ppo_ext.__all__:
        owner = getattr(hf_ppo_ext, name)
        assert f"`{name}" in reference and owner.__doc__
        ours = [kind for kind in owner.__mro__ if kind.__module__.startswith("hf_ppo_ext")]
        for member in {member for kind in ours for member in vars(kind) if not member.startswith("_")}:
            if inspect.isroutine(method := getattr(owner, member)):
                assert method.__doc__, f"{name}.{member}"


def test_only_the_back_ends_ask_which_one_runs():
    asks = re.compile(
        r"is_deepspeed_enabled|is_fsdp_enabled|distributed_type|is_fsdp2|backend\.name [=!i]|\w+Backend\b"
    )
    assert {module.split(".")[1] for module, tree in TREES.items() if asks.search(ast.unparse(tree))} == {"backends"}


def test_only_the_critics_interface_asks_which_kind_of_critic_a_run_has():
    asks = re.compile(r"isinstance\([^)]*\b(ValueHead|HeadOnPolicy|SeparateCritic)\b|shares_backbone")
    assert {module for module, tree in TREES.items() if asks.search(ast.unparse(tree))} == {"hf_ppo_ext.forward.critic"}
