"""Ray on this machine alone: bound to 127.0.0.1, and asking nothing of any other host.

A plain `ray.init()` listens on the machine's public address and, even with its usage statistics off, asks the clouds'
metadata services where it is running. shufcache's tests, example and benchmark all start Ray here instead.
"""

import os
import secrets
import site
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import ray
from ray._private import accelerators, ray_constants

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system, this makes the node's address 127.0.0.1. Otherwise Ray finds it by connecting a socket to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}
# Ray would keep its token in the temporary home, and a second start in this process would not write it again.
_TOKEN = secrets.token_hex(32)


def no_accelerators():
    """Ray does not look for what it is told the number of. Looking for TPUs can ask Google's metadata service."""
    return {"num_gpus": 0, "resources": dict.fromkeys(accelerators.get_all_accelerator_resource_names() - {"GPU"}, 0)}


@contextmanager
def local_ray(num_cpus, **options):
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        # Only a cluster with no such file in its home folder asks the metadata services.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with (
            mock.patch.dict(
                os.environ, ENVIRONMENT, HOME=home, PYTHONUSERBASE=site.getuserbase(), RAY_AUTH_TOKEN=_TOKEN
            ),
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # that variable, as `import ray` read it
        ):
            try:
                yield ray.init(
                    "local", num_cpus=num_cpus, include_dashboard=False, _temp_dir=home, **no_accelerators() | options
                )
            finally:
                ray.shutdown()
