"""What a user installs. Tests marked `packaging` need a package index, and run only with `-m packaging`."""

import os
import subprocess
import sys
import zipfile

import pytest

from tests.test_docs import FRAMEWORKS, README, ROOT, blocks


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
def test_an_install_from_a_git_url_runs_on_the_kernel(tmp_path):
    assert install_and_run_the_first_snippet(f"git+{ROOT.as_uri()}", tmp_path)


@pytest.mark.packaging
def test_an_install_without_a_compiler_runs_on_the_twin(dist, tmp_path):
    [sdist] = dist.glob("*.tar.gz")
    # pip would otherwise keep the wheel that it builds, and could serve it to a later run.
    assert not install_and_run_the_first_snippet(sdist, tmp_path, CC="/bin/false", PIP_NO_CACHE_DIR="1")
