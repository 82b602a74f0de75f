"""dev/setup.sh gives FlashInfer its precompiled kernels, through a stand-in for the `vllm` command."""

import pytest

from draftlane.engines.vllm.plan.capabilities import RELEASES
from tests.unit.test_setup import Checkout, write_script

VERSION = f"{RELEASES[-1].version}.0"


@pytest.fixture
def checkout(tmp_path):
    checkout = Checkout(tmp_path)
    checkout.calls = tmp_path / "vllm.log"
    checkout.calls.touch()
    write_script(checkout.root / ".venv/bin/vllm", f'echo "$*" >>"{checkout.calls}"', 'exit "${STATUS:-0}"')
    return checkout


def test_they_are_downloaded_once(checkout):
    checkout.has_vllm(VERSION)
    assert [checkout.set_up().returncode for _ in range(2)] == [0, 0]
    assert checkout.calls.read_text() == "download-kernels\n"


def test_a_failed_download_says_what_to_do_and_setup_goes_on(checkout):
    checkout.has_vllm(VERSION)
    result = checkout.set_up(STATUS="1")
    assert result.returncode == 0
    assert f"To try again, run `{checkout.root}/.venv/bin/vllm download-kernels`" in result.stderr
    assert "nixl" in checkout.pip_log.read_text()


def test_a_setup_that_skipped_them_leaves_them_to_the_next(checkout):
    checkout.has_vllm(VERSION)
    assert checkout.set_up(DRAFTLANE_SKIP_KERNELS="1").returncode == 0
    assert checkout.calls.read_text() == ""
    checkout.set_up()
    assert checkout.calls.read_text() == "download-kernels\n"


def test_an_amd_gpu_gets_none(checkout):
    checkout.has_vllm(f"{VERSION}+rocm723")
    assert checkout.set_up("mi300x").returncode == 0
    assert checkout.calls.read_text() == ""


def test_a_vllm_that_is_only_shared_is_left_alone(checkout, tmp_path):
    checkout.has_vllm(VERSION)
    python = checkout.root / ".venv/bin/python"
    python.write_text(python.read_text().replace(str(checkout.site), str(tmp_path / "shared")))
    checkout.site.rename(tmp_path / "shared")
    assert checkout.set_up().returncode == 0
    assert checkout.calls.read_text() == ""
