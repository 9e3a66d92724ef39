import gc
import os
import platform
import shutil
import signal
import warnings
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

from rlscale.components.results.tracking.connection import open_client
from rlscale.components.runtime.services import prefect_api
from rlscale.components.storage.store import store_at
from rlscale.components.system import preemption
from rlscale.components.system.home import prefect_password, quiet_libraries

MAY_BE_ABSENT = ("RLSCALE_TEST_DATA", "make test-vllm")
"""In CI a test may skip only for a reason that names one of these: the public data sets, or the real vLLM."""

for name in ("PREFECT_API_URL", "PREFECT_HOME", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)
# Or each of the many child processes would compile the source again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
search_path = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
gc.set_threshold(100_000)
# One thread each: the tests run side by side, on models too small to gain from more.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", AWS_EC2_METADATA_DISABLED="true")
# Wider vector instructions round differently, which sends a seeded run down another path.
if platform.machine() == "x86_64":
    os.environ.update(ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2")
quiet_libraries()
# A background job ignores Ctrl-C, and would pass that on to the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    # Loading a model collects garbage, which would walk every imported library each time.
    gc.freeze()


def failing_a_skip_in_ci(report):
    if os.environ.get("CI") and report.skipped:
        reason = str(report.longrepr)
        if not any(name in reason for name in MAY_BE_ABSENT):
            report.outcome, report.longrepr = "failed", f"CI must run this test, but it skipped: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return failing_a_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return failing_a_skip_in_ci((yield))


@pytest.fixture(scope="session")
def prefect_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("prefect")


@pytest.fixture(scope="session")
def empty_mlflow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mlflow")
    # The test that happens to come first may turn warnings into errors, and MLflow gives some.
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setenv("RLSCALE_HOME", str(folder))
        open_client()
    return folder / "mlflow"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch, prefect_folder, empty_mlflow):
    """A new RLSCALE_HOME. Prefect's database is shared and MLflow's is copied, since each takes seconds to create."""
    (folder := tmp_path / "home").mkdir()
    shutil.copytree(empty_mlflow, folder / "mlflow")
    (folder / "prefect").symlink_to(prefect_folder)
    monkeypatch.setenv("RLSCALE_HOME", str(folder))
    return folder


@pytest.fixture(scope="session")
def running_prefect(prefect_folder, tmp_path_factory):
    """Start the temporary server of a run, keep it for the session, and give the variables that reach it."""
    (folder := tmp_path_factory.mktemp("shared")).joinpath("prefect").symlink_to(prefect_folder)
    with ExitStack() as running:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("RLSCALE_HOME", str(folder))
            wait_for_address = running.enter_context(prefect_api())
            variables = {"PREFECT_API_URL": wait_for_address(), "PREFECT_API_AUTH_STRING": prefect_password()}
        yield variables


@pytest.fixture
def shared_prefect(running_prefect, monkeypatch):
    """Spare each run in a test the start of a Prefect server of its own."""
    for name, value in running_prefect.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def no_notice_outlives_its_test():
    yield
    preemption.notices.clear()


@pytest.fixture
def store(tmp_path):
    return store_at(str(tmp_path / "store"))


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("RLSCALE_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set RLSCALE_TEST_DATA to the folder of public data sets")
    return Path(folder)


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("no chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--disable-quic", "--disable-background-networking"]
        )
        yield browser.new_page(viewport={"width": 1400, "height": 900})
        browser.close()


@pytest.fixture(scope="session")
def scripted_sweep(tmp_path_factory):
    from scripted import SWEEP
    from support import prepare, small_study

    store = store_at(str(tmp_path_factory.mktemp("scripted") / "prepared"))
    return store, prepare(store, small_study(*SWEEP, "seeds=[0, 1]"))


@pytest.fixture
def start(scripted_sweep, tmp_path):
    """Make a run of the scripted sweep under some settings, in a store that goes by a name."""
    from scripted import SWEEP, copy_of, scripted_run
    from support import small_study

    def start(*settings, name="store"):
        prepared, manifest = scripted_sweep
        if not (folder := tmp_path / name / "alone").exists():
            copy_of(prepared, folder)
        return scripted_run(store_at(str(folder)), manifest, small_study(*SWEEP, *settings))

    return start
