import signal

# A shell's background job ignores SIGINT, and so would every process on which a test presses Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

LONGEST = (
    "test_api.py",
    "test_methods.py",
    "test_train.py",
    "test_governor_on_vllm.py",
    "test_worker_faults.py",
)


def pytest_collection_modifyitems(items):
    """Each file goes to the next free process. A long one that started last would leave the others idle."""

    def rank(item):
        folder = item.path.relative_to(item.config.rootpath).parts[1]
        return folder != "engine", folder == "unit", item.path.name not in LONGEST

    items.sort(key=rank)
