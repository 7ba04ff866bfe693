"""What a user installs. Tests marked `packaging` need a package index, and run only with `-m packaging`."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests.test_docs import FRAMEWORKS, README, ROOT, blocks

# What tells platforms apart, and what some of them lack.
PLATFORM_MODULES = {"_winapi", "fcntl", "grp", "mmap", "msvcrt", "posix", "pty", "pwd", "resource", "termios", "winreg"}
PLATFORM_NAMES = re.compile(
    r"sys\.platform|platform\.system|ctypes\.(CDLL|cdll|windll)|select\.(e?poll|kqueue)"
    r"|signal\.(SIG(?!INT$|TERM$|_)\w+|alarm|pthread_\w+|setitimer)"
    r"|os\.(name|fork\w*|register_at_fork|f(data)?sync|p(read|write)v?|posix_\w+|sched_\w+|sysconf|f?statvfs|uname|nice"
    r"|[gs]ete?[ugs]id|killpg|[fl]?chown|lockf|mkfifo|sendfile|O_(DIRECT\w*|NO\w+|CLOEXEC|D?SYNC|TMPFILE|BINARY))"
)


def run(*command, cwd, **variables):
    """Run a command that can see nothing of the checkout, nor this run's choice of kernel."""
    hidden = ("PYTHONPATH", "SHUFCACHE_NO_NATIVE")
    environment = {name: value for name, value in os.environ.items() if name not in hidden} | variables
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install_and_run_the_first_snippet(requirement, folder, **variables):
    """Returns whether the snippet ran on the C kernel."""
    python = folder / "env" / "bin" / "python"
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    run(python, "-m", "pip", "install", requirement, cwd=folder, **variables)
    report = "print(len(data), data.info().native, sc.__file__)"
    output = run(python, "-W", "error", "-c", blocks(README, "python")[0].code + report, cwd=folder)
    count, native, location = output.splitlines()[-1].split(maxsplit=2)
    assert count == "10000"
    assert location.startswith(str(folder / "env"))
    return native == "True"


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """An sdist of the last commit, and a wheel built from that sdist."""
    folder = tmp_path_factory.mktemp("dist")
    run("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
    run(sys.executable, "-m", "build", "--outdir", folder, "clone", cwd=folder)
    return folder


@pytest.fixture
def wheel(dist):
    [path] = dist.glob("*.whl")
    return path


def platform_specifics(file):
    names = set()
    for node in ast.walk(ast.parse(file.read_bytes())):
        match node:
            case ast.Import():
                names |= {alias.name for alias in node.names}
            case ast.ImportFrom():
                names |= {node.module or "", *(f"{node.module}.{alias.name}" for alias in node.names)}
            case ast.Attribute(ast.Name(module), name):
                names.add(f"{module}.{name}")
            case ast.Call(ast.Name("getattr" | "hasattr"), [ast.Name(module), ast.Constant(name), *_]):
                names.add(f"{module}.{name}")
    return {name for name in names if name in PLATFORM_MODULES or PLATFORM_NAMES.fullmatch(name)}


def test_all_that_differs_between_platforms_is_in_one_module():
    package = ROOT / "shufcache"
    found = {file.relative_to(package).as_posix(): platform_specifics(file) for file in package.rglob("*.py")}
    assert {"fcntl", "os.O_DIRECT", "os.register_at_fork", "sys.platform"} <= found.pop("_base/disk.py")
    assert {file: names for file, names in found.items() if names} == {}


def test_importing_and_using_shufcache_loads_no_framework(tmp_path):
    # Stand-ins, so that an import shows whether or not the real thing is installed.
    optional = FRAMEWORKS | {"PIL", "ml_dtypes", "pandas", "pyarrow", "scipy", "sklearn"}
    for name in optional:
        (tmp_path / f"{name}.py").touch()
    program = "import sys, shufcache as sc; list(sc.cache([{'x': 1.5}]).adapt().batch(1)); print(*sys.modules)"
    assert optional & set(run(sys.executable, "-c", program, cwd=tmp_path).split()) == set()


@pytest.mark.packaging
def test_the_wheel_is_abi3_and_typed_and_holds_only_the_package(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    assert "-cp311-abi3-" in wheel.name
    assert {"shufcache/py.typed", "shufcache/_native/_kernel.pyi", "shufcache/_native/_kernel.abi3.so"} <= names
    assert {name.partition("/")[0] for name in names if ".dist-info/" not in name} == {"shufcache"}


@pytest.mark.packaging
def test_the_wheel_runs_on_the_kernel(wheel, tmp_path):
    assert install_and_run_the_first_snippet(wheel, tmp_path)


@pytest.mark.packaging
def test_the_wheel_passes_the_audit_and_the_tests_that_cibuildwheel_gives_it(dist, wheel, tmp_path):
    settings = tomllib.loads((dist / "clone/pyproject.toml").read_text("utf-8"))["tool"]["cibuildwheel"]
    scripts = tmp_path / "env" / "bin"
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    run(scripts / "pip", "install", wheel, "abi3audit", *settings["test-requires"], cwd=tmp_path)
    run(scripts / "abi3audit", "--strict", wheel, cwd=tmp_path)
    for source in (dist / "clone" / name for name in settings["test-sources"]):
        (shutil.copytree if source.is_dir() else shutil.copy)(source, tmp_path / source.name)
    variables = {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}", "SHUFCACHE_REQUIRE_ALL": ""}
    assert " passed" in run("sh", "-c", " && ".join(settings["test-command"]), cwd=tmp_path, **variables)


@pytest.mark.packaging
def test_an_install_from_a_git_url_runs_on_the_kernel(tmp_path):
    assert install_and_run_the_first_snippet(f"git+{ROOT.as_uri()}", tmp_path)


@pytest.mark.packaging
def test_an_install_without_a_compiler_runs_on_the_fallback(dist, tmp_path):
    [sdist] = dist.glob("*.tar.gz")
    # pip would otherwise keep the wheel that it builds, and could serve it to a later run.
    assert not install_and_run_the_first_snippet(sdist, tmp_path, CC="/bin/false", PIP_NO_CACHE_DIR="1")
