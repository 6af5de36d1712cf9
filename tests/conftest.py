import collections
import contextlib
import importlib.util
import os
import re
import shutil
import sys
import warnings
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import heedful
import heedful.vulkan
from heedful._backends.vulkan.adapters import current_adapter
from heedful._backends.vulkan.device import open_device
from heedful._dispatch import scope
from heedful._runtime.tuning import store

pytest.register_assert_rewrite("support")
HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("LP_NUM_THREADS", "1")  # lavapipe's
VULKAN_ADAPTER = os.environ.get("HEEDFUL_VULKAN_ADAPTER") or "software"
# These need gradients, dropout, CUDA or a split's parts, or only test a compiler.
NOT_FOR_VULKAN = re.compile(
    r"gradient|dropout|autograd|training|_gpu\.py|opcheck|fbgemm|compiles_once"
    r"|test_(packed_steps|speculation|latent|indices)\.py|test_invariance.*(with_training|quantized)"
)
# Every test in these folders has the mark `integration`.
INTEGRATION = ("compat", "context_parallel", "examples", "export", "integrations", "tools")


@dataclass(frozen=True)
class Backend:
    name: str
    device: str

    @property
    def interpreted(self):
        return self.name == "triton" and self.device == "cpu"

    @property
    def emulated(self):
        """Whether a CPU plays the GPU, so that size only costs time."""
        return self.interpreted or (self.name == "vulkan" and VULKAN_ADAPTER == "software")

    def randn(self, *shape, dtype=torch.float16):
        return torch.randn(shape, device=self.device).to(dtype)

    def tensor(self, values, dtype=None):
        return torch.as_tensor(values, dtype=dtype).to(self.device)

    def cache(self, *sizes, **form):
        """On `vulkan` it lives on the device, unless it has pages."""
        resident = self.name == "vulkan" and not form.get("page_size")
        return heedful.KVCache(*sizes, device="vulkan" if resident else self.device, **form)

    @property
    def half(self):
        """bfloat16 wherever it runs."""
        return torch.float16 if self.interpreted else torch.bfloat16

    @property
    def finest(self):
        return torch.float16 if self.name == "hopper" else torch.float32


BACKENDS = {
    "torch": Backend("torch", "cpu"),
    "torch-gpu": Backend("torch", "cuda"),
    "triton": Backend("triton", "cuda" if HAS_GPU else "cpu"),
    "hopper": Backend("hopper", "cuda"),
    "vulkan": Backend("vulkan", "cpu"),
}


def unavailable(what, reason):
    """Skip, unless HEEDFUL_TEST_REQUIRE says that this was set up."""
    if what in os.environ.get("HEEDFUL_TEST_REQUIRE", "").split(","):
        pytest.fail(f"{what} is required here, but {reason}")
    pytest.skip(f"{what}: {reason}")


def require_module(name):
    if importlib.util.find_spec(name) is None:
        unavailable(name, "it is not installed")


def import_executorch(module):
    """`make test` puts the wheel in a folder of its own, which then stays on the path."""
    if (folder := str(Path(sys.prefix, "executorch"))) not in sys.path:
        sys.path.append(folder)
    try:
        with warnings.catch_warnings(action="ignore"):
            return importlib.import_module(f"executorch.{module}")
    except (ImportError, OSError) as error:
        unavailable("executorch", f"its {module} does not load: {error}")


def download(name):
    require_module("transformers")
    from huggingface_hub import snapshot_download

    from heedful.integrations.transformers import register

    register()
    try:
        return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    except OSError as error:
        unavailable("models", f"{name} cannot be downloaded: {error}")


def has_own_triton():
    (wanted,) = (x for x in map(Requirement, metadata.requires("torch")) if x.name == "triton")
    return metadata.version("triton") in wanted.specifier


@pytest.fixture
def aot_inductor(monkeypatch):
    """Skips if heedful refuses to build a package with a Triton that is not PyTorch's own."""
    if not shutil.which("g++"):
        unavailable("g++", "AOTInductor needs it")
    compile_package = torch._inductor.aoti_compile_and_package

    def compile_or_skip(*arguments, **options):
        try:
            return compile_package(*arguments, **options)
        except Exception as error:  # the compilers wrap it
            if "cannot analyse a kernel" in str(error) and not has_own_triton():
                pytest.skip("this PyTorch can analyse only the kernels of its own Triton")
            raise

    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", compile_or_skip)


@pytest.fixture
def adapter():
    """Chooses the Vulkan adapter: the software one, unless HEEDFUL_VULKAN_ADAPTER names another."""
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(heedful.vulkan.use(VULKAN_ADAPTER))
        except (heedful.UnsupportedError, ValueError) as error:
            unavailable("vulkan", str(error))
        yield VULKAN_ADAPTER


def pytest_itemcollected(item):
    if item.path.parent.name in INTEGRATION:
        item.add_marker("integration")


def pytest_collection_modifyitems(config, items):
    def is_pointless(item):
        on_vulkan = hasattr(item, "callspec") and item.callspec.params.get("backend") == "vulkan"
        return on_vulkan and NOT_FOR_VULKAN.search(item.nodeid)

    config.hook.pytest_deselected(items=list(filter(is_pointless, items)))
    items[:] = [item for item in items if not is_pointless(item)]


@pytest.fixture
def vulkan(adapter, monkeypatch):
    """Forces the back end, and gives its device, which is as it was again after the test."""
    device = open_device(current_adapter())
    for name in ("limits", "has_subgroups", "flushes_subnormals"):
        monkeypatch.setattr(device, name, getattr(device, name))
    monkeypatch.setattr(device, "queries", None)
    monkeypatch.setattr("heedful._dispatch.plans._plans", {})
    with heedful.use_backend("vulkan"):
        yield device


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Runs the test once on each back end, forced."""
    backend = BACKENDS[request.param]
    if backend.device == "cuda" and not HAS_GPU:
        unavailable(request.param, "it needs a GPU")
    if backend.name == "vulkan":
        request.getfixturevalue("adapter")
    probe = backend.randn(1, 1, 1, 64)
    with heedful.use_backend(backend.name):
        try:
            heedful.explain(probe, probe, probe)
        except heedful.UnsupportedError as refusal:
            unavailable(request.param, str(refusal))
        yield backend


@pytest.fixture(autouse=True, scope="session")
def _quicker_interpreter():
    if not HAS_GPU and importlib.util.find_spec("triton"):
        importlib.import_module("quick_interpreter").install()


def _forget_tuning():
    store.user_entries.cache_clear()
    store._warned.clear()
    heedful._dispatch.plans.forget_plans()


@pytest.fixture(autouse=True, scope="session")
def _untuned(tmp_path_factory):
    """Keeps the tests away from the user's own tuning cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEEDFUL_CACHE_DIR", str(tmp_path_factory.mktemp("untuned")))
        yield


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """One that does not exist yet."""
    monkeypatch.setenv("HEEDFUL_CACHE_DIR", str(tmp_path / "cache"))
    _forget_tuning()
    yield tmp_path / "cache"
    _forget_tuning()


@pytest.fixture(autouse=True)
def _nothing_stays_forced():
    """Or later tests would fail, and only in some orders."""
    yield
    left = heedful._dispatch.scope.forced.backend
    scope._chosen.set(scope.Choices())
    assert left is None


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def transformers():
    """The module, with heedful registered, and gradients off."""
    require_module("transformers")
    import transformers

    from heedful.integrations.transformers import register

    register()
    torch.compiler.reset()
    with torch.no_grad():
        yield transformers


@contextlib.contextmanager
def skip_if_refused():
    """For calls beyond a back end's limits, which test_dispatch.py pins down."""
    try:
        yield
    except heedful.UnsupportedError as refusal:
        pytest.skip(str(refusal))


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip; `-rs` would print one for each test."""
    reasons = (report.longrepr[2] for report in terminalreporter.stats.get("skipped", []))
    for reason, count in collections.Counter(reasons).most_common():
        terminalreporter.line(f"{reason} ({count})")
