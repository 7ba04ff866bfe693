"""What import-linter, which checks the layers, cannot see."""

import ast
import pkgutil
from importlib import import_module
from pathlib import Path
from types import ModuleType

import shufcache as sc

PACKAGE = Path(sc.__file__).parent
FILES = sorted(PACKAGE.rglob("*.py"))


def test_the_root_holds_only_what_users_import():
    modules = {module.name: module.ispkg for module in pkgutil.iter_modules([str(PACKAGE)])}
    public = {name for name in modules if not name.startswith("_")}
    assert public == {"cli", "errors", "keras", "ray", "sources", "tensorflow", "torch"}
    assert [name for name, is_package in modules.items() if name not in public and not is_package] == ["__main__"]


def test_no_name_in_a_package_shadows_one_of_its_modules():
    for file in (file for file in FILES if file.name == "__init__.py"):
        package = import_module(".".join(file.parent.relative_to(PACKAGE.parent).parts))
        for module in pkgutil.iter_modules(package.__path__):
            assert isinstance(getattr(package, module.name, package), ModuleType), (package.__name__, module.name)


def test_no_function_imports_a_module_of_the_package():
    """Only other libraries are imported late: those that are optional, or slow to load."""
    for file in FILES:
        for function in (node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, ast.FunctionDef)):
            imports = [
                ast.unparse(each) for each in ast.walk(function) if isinstance(each, ast.Import | ast.ImportFrom)
            ]
            assert not [line for line in imports if line.split()[1].startswith(("shufcache", "."))], file
