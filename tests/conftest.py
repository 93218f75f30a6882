import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Nothing may look beyond this machine, except for the tests marked `hub`.
os.environ.update(GLOO_SOCKET_IFNAME="lo", RAY_USAGE_STATS_ENABLED="0", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(WANDB_MODE="disabled", TOKENIZERS_PARALLELISM="false")
# torch's idle threads would spin on the other test process's core, and training would take thrice as long.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            unavailable("GPUCACHE_REQUIRE_CUDA", "no CUDA device")


def unavailable(requirement, reason):
    (pytest.fail if os.environ.get(requirement) else pytest.skip)(reason)


@pytest.fixture(scope="session", autouse=True)
def ranks_pause_before_they_end():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(Path(__file__).parent / "support" / "ranks"), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def from_hub():
    """Loads a model or a processor by name. Skips without a network, except in CI."""

    def load(kind, name, **options):
        try:
            return kind.from_pretrained(name, **options)
        except OSError as error:
            unavailable("CI", f"the hub cannot be reached for {name}: {error}")

    return load


@pytest.fixture(scope="session")
def compiled():
    try:
        from gpucache.decode._normalise import normalise
    except ImportError:
        unavailable("CI", "gpucache was installed without a C compiler")
    return normalise


@pytest.fixture(params=["cpu", "dali", "cpu as on Arm with no compiler"])
def pixel_backend(request, monkeypatch):
    """Every way in which pixels are made."""
    if request.param == "cpu as on Arm with no compiler":
        for module in ("cykooz_resizer", "gpucache.decode._normalise"):
            monkeypatch.setitem(sys.modules, module, None)  # so it can be neither found nor imported
        return "cpu"
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")
    return request.param


@pytest.fixture(params=["cpu", "dali"])
def backend(request):
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")
    return request.param


@pytest.fixture(scope="session")
def visualglm_cache(tmp_path_factory):
    """26 samples, each with a picture of its own. Not to be changed."""
    from tests.support.data import build, visualglm_rows

    folder = tmp_path_factory.mktemp("visualglm")
    return build(folder, visualglm_rows(folder, 26))


@pytest.fixture(scope="session")
def chat_cache(tmp_path_factory):
    """61 conversations of many lengths; a third have pictures, some of them shared. Not to be changed."""
    from tests.support.data import build, chat_rows

    folder = tmp_path_factory.mktemp("chat")
    return build(folder, chat_rows(folder, 61))


@pytest.fixture
def a_call_for_each_batch(monkeypatch):
    """Otherwise, timing decides which batches share a call of a serial backend."""
    monkeypatch.setattr("gpucache.decode.backlog._MOST_IMAGES_TOGETHER", 0)
