"""What a split launch is planned with, given to the parts of vLLM that refused it on a GPU."""

import os
import re
from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest

from draftlane.engines.vllm import environment
from draftlane.engines.vllm.plan import capabilities
from draftlane.engines.vllm.plan.transfer_flags import STATE_LAYOUT
from tests.support.checkpoints import write_pair
from tests.support.kv_sides import arguments_of, plan, vllm_environment  # noqa: F401
from tests.support.vllm_objects import kv_cache_config
from tests.unit.planning import specimens

LOCK = Path(__file__).parents[2] / "dev/locks/nixl.txt"
ROLES = pytest.mark.parametrize("role", ["prefill", "decode"])


class AgentStarts(Exception):
    """NIXL's worker has accepted the model."""


@pytest.fixture
def start_nixl_worker(tmp_path):
    """For a model with a recurrent layer, with the locked version of NIXL, up to where it needs a device."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker
    from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout

    os.environ.pop(STATE_LAYOUT, None)  # Any config that vLLM has made in this process has set it.
    locked = re.search(r"^nixl==(.+)", LOCK.read_text(), re.MULTILINE)[1]

    def start(role):
        planned = plan(write_pair("ngram", tmp_path).target, "--role", role, "--speculate", "off")
        with patch.dict(os.environ):  # Here vLLM sets the layout for a CPU, and for no GPU.
            config = arguments_of(planned, tmp_path).create_engine_config()
        config.scheduler_config.disable_hybrid_kv_cache_manager = False
        caches = kv_cache_config(8, config.cache_config.block_size, recurrent=True)
        get_conv_state_layout.cache_clear()
        with (
            patch.object(base_worker, "NixlWrapper", MagicMock(side_effect=AgentStarts)),
            patch("importlib.metadata.packages_distributions", return_value={"nixl": ["nixl"]}),
            patch("importlib.metadata.version", return_value=locked),
        ):
            KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, caches)

    yield start
    get_conv_state_layout.cache_clear()


@ROLES
def test_nixl_takes_a_hybrid_model_with_the_planned_variables(start_nixl_worker, tmp_path, monkeypatch, role):
    release = capabilities.installed()
    monkeypatch.setattr(capabilities, "planned_for", lambda hardware: release)
    hybrid = specimens.write(tmp_path / "hybrid", specimens.hybrid())
    planned = plan(hybrid, "--role", role, "--hardware", "mi300x", "--skip-check")
    if STATE_LAYOUT in planned.env:
        with pytest.raises(AssertionError, match="DS conv state layout"):
            start_nixl_worker(role)

    environment.prepare(planned.env)
    with pytest.raises(AgentStarts):
        start_nixl_worker(role)


@ROLES
def test_deepseek_v4_takes_the_kv_type_that_is_planned_on_rocm(tmp_path, role):
    from vllm.models.deepseek_v4.attention import _resolve_dsv4_kv_cache_dtype

    family = {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4"}
    target = specimens.write(tmp_path / "v4", specimens.deepseek(**family))
    planned = plan(target, "--role", role, "--hardware", "mi355x", "--speculate", "mtp", "--skip-check")
    flags = planned.engine_flags
    assert _resolve_dsv4_kv_cache_dtype(True, flags.text("kv-cache-dtype"), None)[0] == "fp8_ds_mla"
    assert "attention-backend" not in flags  # It has one of its own, and so has its drafter.
    assert "attention_backend" not in planned.speculation.options
    with pytest.raises(ValueError, match="only supports fp8"):
        _resolve_dsv4_kv_cache_dtype(True, "bfloat16", None)
