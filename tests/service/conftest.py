"""Real servers, started by the code of `rlscale up`. `make test-system` runs these."""

import os
import shutil

import pytest

from rlscale.components.runtime.services import local_stack
from rlscale.components.system.child import free_port


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep the tests that use the servers on two workers, since each worker starts its own."""
    for item in items:
        if "running_stack" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("faults" if "trial" in item.fixturenames else "stack"))


@pytest.fixture(scope="session")
def running_stack(tmp_path_factory):
    if not (shutil.which("weed") or shutil.which("minio")):
        pytest.fail("these tests need SeaweedFS or MinIO on PATH; conda-forge has both")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("RLSCALE_HOME", str(tmp_path_factory.mktemp("stack")))
        with local_stack(free_port(), free_port(), free_port()) as opened:
            yield opened


@pytest.fixture
def stack(running_stack, monkeypatch):
    for name, value in running_stack.environment.items():
        monkeypatch.setenv(name, value)
    return running_stack
