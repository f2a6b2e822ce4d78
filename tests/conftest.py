import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["DO_NOT_TRACK"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ.pop("NO_CUDA_GRAPHS", None)
# transformers, and on some CPUs bitsandbytes, would fetch kernels from the Hub.
os.environ["USE_HUB_KERNELS"] = "NO"
sys.modules["kernels"] = None
if not Path("/dev/nvidiactl").exists() and not Path("/dev/dxg").exists():
    # Triton reads this when it is first imported, which other libraries may do at any time.
    os.environ["TRITON_INTERPRET"] = os.environ["XFORMERS_ENABLE_TRITON"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # each worker's idle threads would spin on another's core
    os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell starts background jobs with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# It also draws from the literals of whichever modules are loaded, so by the order of the tests.
assert callable(providers._get_local_constants)
providers._get_local_constants = lambda: providers.Constants()

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("FASTGEN_TEST_DATA", ROOT.parent / "shared" / "data")).resolve()
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def data():
    """The folder of third-party checkpoints, tokenizers and texts."""
    if not DATA.is_dir():
        pytest.skip("no third-party test data: set FASTGEN_TEST_DATA to its folder")
    return DATA


@pytest.fixture(scope="session")
def smol():
    """The folder of SmolLM2-135M-Instruct, downloaded once, by file: not all mirrors list files."""
    from huggingface_hub import hf_hub_download

    configs = ("config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config")
    files = [f"{name}.json" for name in configs] + ["model.safetensors"]
    (folder,) = {Path(hf_hub_download(SMOL, file)).parent for file in files}
    return folder
