import os
import signal

from tests.support import runner_v2, warm

# A shell's background job ignores SIGINT, and so would every process on which a test presses Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

LONGEST = (
    "test_ngram_on_vllm.py",
    "test_api.py",
    "test_methods.py",
    "test_train.py",
    "test_governor_on_vllm.py",
    "test_fleet_on_vllm.py",
    "test_worker_faults.py",
    "test_outages.py",
)


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every engine in a new interpreter")
    parser.addoption("--reverse", action="store_true", help="run the tests last to first")
    parser.addoption("--vllm", metavar="0.36", help="run on the vLLM that GPUs get, in Triton's interpreter")


def pytest_configure(config):
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # Several engines share the cores.
    warm.enabled = not config.getoption("cold")
    if version := config.getoption("vllm"):
        runner_v2.switch_to(version)


def pytest_collection_modifyitems(config, items):
    """Each file goes to the next free process. A long one that started last would leave the others idle."""

    def rank(item):
        folder = item.path.relative_to(item.config.rootpath).parts[1]
        return folder != "engine", folder == "unit", item.path.name not in LONGEST

    if config.getoption("reverse"):
        items.reverse()
    items.sort(key=rank)
