"""The shell examples of the docs run, through the installed script."""

import os
import re
import subprocess
import sysconfig

import pytest

from tests.cli.shell import environment
from tests.processes import PATIENCE, ROOT
from tests.test_docs import blocks

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs bash")


def run_page(name):
    script = "\n".join(block.code for block in blocks(ROOT / "docs" / name, "sh"))
    env = environment(PATH=sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"])
    command = ["bash", "-euo", "pipefail", "-c", script]
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_the_command_line_page_runs_and_shows_what_info_prints():
    [shown] = blocks(ROOT / "docs" / "command-line.md", "text")
    assert re.sub(r"(path|size) .*\n", "", shown.code) in re.sub(r"(path|size) .*\n", "", run_page("command-line.md"))


def test_the_export_commands_of_the_files_page_run():
    assert run_page("files.md").endswith("shuffled/shufcache-00001-of-00002.tfrecord\n")
