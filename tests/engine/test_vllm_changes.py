"""Each place where Draftlane changes vLLM's behaviour, with the lines of vLLM's source that it relies on.

A hook that vLLM no longer calls, or an attribute that it no longer reads, raises nothing. When one of these
fails, read what vLLM does now, and mend the change or delete it. Other tests run the changes themselves.
test_gpu_release.py runs this file on the release that GPUs get, too.
"""

import ast
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

import draftlane.engines.vllm
from draftlane.engines.vllm import each_process
from draftlane.engines.vllm.core import fatal_errors
from draftlane.engines.vllm.plan import capabilities
from tests.support import runner_v2

OURS = Path(draftlane.engines.vllm.__file__).parent
VLLM = Path(find_spec("vllm").origin).parent
HAS_V1 = capabilities.installed().has_runner_v1

SCHEDULER = "v1/core/sched/scheduler.py"
GRAMMARS = "v1/structured_output/__init__.py"
RUNNER_V1, RUNNER_V2 = "v1/worker/gpu_model_runner.py", "v1/worker/gpu/model_runner.py"
GRAPHS = "v1/worker/gpu/cudagraph_utils.py"
SPECULATOR = "v1/worker/gpu/spec_decode/speculator.py"
CONNECTORS = "distributed/kv_transfer/kv_connector/v1"
OFFLOAD_EVENTS = f"{CONNECTORS}/offloading/events.py"
MORIIO = f"{CONNECTORS}/moriio/moriio_connector.py"
OPENAI, APIS = "entrypoints/openai", ("chat_completion", "completion", "responses")
CHAT, RESPONSES = f"{OPENAI}/chat_completion/serving.py", f"{OPENAI}/responses/serving.py"
MESSAGES, PARSER = "entrypoints/anthropic/serving.py", "parser/abstract_parser.py"


def on_cpus(*lines):
    return lines if HAS_V1 else ()


def on_gpus(*lines):
    return () if HAS_V1 else lines


CONTRACTS = {
    "core/scheduler.py": [
        (SCHEDULER, "self._update_after_schedule(scheduler_output)"),
        (SCHEDULER, "self._free_request(request"),
        (SCHEDULER, "self.dynamic_sd_lookup is None"),
        ("v1/core/sched/async_scheduler.py", "scheduler_output.num_spec_tokens_to_schedule"),
        ("v1/engine/core.py", "self.scheduler.update_draft_token_ids("),
        *on_gpus((SCHEDULER, ".num_drafted_tokens_per_req")),
    ],
    "core/kv_transfer_stats.py": [
        (SCHEDULER, "prefill_stats=prefill_stats"),
        ("v1/engine/output_processor.py", "engine_core_output.kv_transfer_params"),
    ],
    "core/fatal_errors.py": [
        *(("v1/engine/core.py", f'"{words}') for words in fatal_errors._FATAL[:2]),
        *(("v1/executor/multiproc_executor.py", f'"{words}') for words in fatal_errors._FATAL[2:]),
    ],
    "each_process.py": [("utils/system_utils.py", "multiprocessing.get_context(")],
    "driver/convert.py": [("v1/engine/input_processor.py", "params.verify(")],
    "driver/structured_output.py": [(GRAMMARS, "structured_outputs._backend")],
    "driver/engine.py": [
        ("v1/metrics/loggers.py", "self.stat_loggers.append(PrometheusStatLogger("),
        ("v1/engine/output_processor.py", "request_id=req_state.external_req_id"),
    ],
    "driver/headless.py": [("entrypoints/cli/serve.py:run_headless", "engine_args.create_engine_config(")],
    "plan/graphs.py": on_gpus(
        ("config/vllm.py", "speculative_config.num_speculative_tokens_per_batch_size,"),
        ("config/vllm.py", "def _set_cudagraph_sizes(self)"),
        ("config/compilation.py", "decode_cudagraph_capture_request_sizes:"),
        ("config/compilation.py", "prefill_cudagraph_capture_token_sizes:"),
    ),
    "plugin.py": [
        ("engine/arg_utils.py", "load_general_plugins()"),
        ("engine/arg_utils.py:create_engine_config", "self.create_speculative_config("),
    ],
    "ngram/scheduler.py": [(SCHEDULER, "request.spec_token_ids"), (SCHEDULER, "spec_decoding_stats")],
    "ngram/counts.py": [
        ("v1/metrics/stats.py:RequestSpecDecodeMetrics", "per_step_drafted: list[int]"),
        ("v1/metrics/stats.py:RequestSpecDecodeMetrics", "per_step_accepted: list[int]"),
        ("v1/spec_decode/metrics.py:SpecDecodingStats", "num_draft_tokens_per_pos: list[int]"),
    ],
    "ngram/worker.py": [
        *on_cpus((RUNNER_V1, "self.drafter.propose(")),
        *on_gpus(
            (RUNNER_V2, "self.speculator.propose("),
            (SPECULATOR, "self.observe_verification("),
            (RUNNER_V2, "self.prepare_inputs("),
            (SPECULATOR, "self.use_acceptance_estimator"),
            (SPECULATOR, "self.draft_token_confidence_probs"),
            ("v1/worker/gpu_worker.py", "self.model_runner.initialize_kv_cache("),
        ),
    ],
    "ngram/runner.py": on_gpus(
        (RUNNER_V2, "self.model_state.prepare_attn("),
        (RUNNER_V2, "self.sample("),
        (RUNNER_V2, "self.req_states.draft_tokens"),
    ),
    "ngram/graphs.py": on_gpus(
        *((f"{GRAPHS}:_init_candidates", f"self.{name}") for name in ("_capture_descs", "_candidates")),
        *((GRAPHS, f"self.{name}") for name in ("_decode_descs", "decode_max_reqs", "decode_query_len")),
        (GRAPHS, "self.varlen_decode"),
        ("v1/worker/gpu/input_batch.py:InputBatch", "max_query_len:"),
    ),
    "patches/install.py": [
        ("v1/engine/core.py:preprocess_add_request", "self.structured_output_manager.grammar_init(req)"),
    ],
    "patches/resume.py": [
        (SCHEDULER, "NewRequestData.from_request("),
        ("v1/request.py", "self.output_token_ids = ConstantList(self._output_token_ids)"),
        ("v1/core/sched/output.py:prompt_len", "len(self.prompt_token_ids)"),
        (f"{RUNNER_V2}:add_requests", "all_token_ids=new_req_data.prefill_token_ids"),
        *on_cpus(
            (f"{RUNNER_V1}:_update_states", "output_token_ids=[]"),
            (f"{RUNNER_V1}:_update_states", "self.input_batch.add_request(request)"),
            (RUNNER_V1, "gen.set_offset(gen.get_offset() - 4)"),
            ("v1/sample/ops/topk_topp_sampler.py:forward_cpu", "torch.randint(0, 2**31, (1,), generator=gen"),
        ),
    ],
    "patches/grammar_start.py": [
        (f"{GRAMMARS}:_get_constraint_bounds", "if structured_req.reasoning_ended: return _CONSTRAINED"),
        (f"{GRAMMARS}:accept_tokens", "structured_req.reasoning_ended = True return grammar.accept_tokens("),
        (f"{GRAMMARS}:grammar_init", "self.executor.submit(self._create_grammar"),
        (f"{GRAMMARS}:grammar_bitmask", "self._fill_bitmasks((("),
        (f"{GRAMMARS}:_fill_bitmasks", "for grammar, index, apply_bitmask"),
        (f"{GRAMMARS}:_fill_bitmasks", "grammar.fill_bitmask(self._grammar_bitmask, index)"),
    ],
    "patches/grammar_backends.py": on_cpus((f"{GRAMMARS}:grammar_init", "if self.backend is None:")),
    "patches/cpu_sampler.py": on_cpus(
        ("v1/sample/rejection_sampler.py:apply_sampling_constraints", "= expand_batch_to_tokens("),
        ("v1/sample/rejection_sampler.py:apply_sampling_constraints", "return apply_top_k_top_p("),
        ("v1/sample/sampler.py", "logitsprocs.argmax_invariant"),
        ("v1/sample/sampler.py", "logitsprocs.non_argmax_invariant"),
    ),
    "driver/offloading.py": [
        ("config/vllm.py:_post_init_kv_transfer_config", "self.cache_config.kv_offloading_size) is None"),
        (
            "config/vllm.py:_post_init_kv_transfer_config",
            '"cpu_bytes_to_use": kv_offloading_size * (1 << 30)',
        ),
        (f"{CONNECTORS}/multi_connector.py", "if to_return[0] == 0 and toks > 0:"),
        ("v1/kv_offload/cpu/shared_offload_region.py", "/dev/shm/vllm_offload_{engine_id}"),
        ("v1/kv_offload/base.py", '.get("self_describing_kv_events"'),
        ("v1/kv_offload/tiering/fs/manager.py", "if enable_kv_events:"),
    ],
    "patches/offload_events.py": [
        (f"{OFFLOAD_EVENTS}:_build_event_metadata", "extra_keys=None"),
        (f"{OFFLOAD_EVENTS}:_take_stored_event", "extra_keys=to_event_extra_keys(meta.extra_keys)"),
        ("v1/core/kv_cache_utils.py", '("cache_salt", request.cache_salt)'),
        (OFFLOAD_EVENTS, "self._build_event_metadata(req, group_config, chunk_idx)"),
        *on_gpus((f"{OFFLOAD_EVENTS}:on_new_request", "self._request_contexts[request.request_id] =")),
    ],
    "patches/moriio.py": on_gpus(
        (MORIIO, "self._moriio_handshake,"),
        (MORIIO, "self._read_blocks_for_req("),
        (MORIIO, "self.connector_scheduler.request_finished("),
        (MORIIO, "time.monotonic() + self._defer_timeout"),
        (MORIIO, "in self._reqs_need_recv.items():"),
        (MORIIO, "invalid, self._invalid_block_ids = self._invalid_block_ids, set()"),
    ),
    "patches/failed_reads.py": on_gpus(
        (SCHEDULER, "self._handle_invalid_blocks("),
        (SCHEDULER, "not self.recompute_kv_load_failures"),
    ),
    "frontend/vllm/serving.py": [
        *((f"{OPENAI}/{api}/serving.py", "self.engine_client.generate(") for api in APIS),
        ("entrypoints/generate/beam_search/online.py", "self.engine_client.generate("),
        ("entrypoints/generate/base/serving.py", "self.engine_client = engine_client"),
        (CHAT, "if self.parser_cls is not None"),
        (RESPONSES, "self.parser is None"),
        ("config/vllm.py:VllmConfig", "def __post_init__(self)"),
    ],
    "frontend/vllm/patches/dynamo_parsers.py": [
        (PARSER, "self._reasoning_parser.adjust_initial_state_from_prompt("),
        (PARSER, "self._tool_parser.extract_tool_calls_streaming("),
    ],
    "frontend/vllm/patches/logprobs.py": [
        (CHAT, "self._create_chat_logprobs(token_ids="),
        (RESPONSES, "self._create_response_logprobs(token_ids="),
    ],
    "frontend/vllm/patches/long_calls.py": [
        ("parser/engine/parser_engine.py", "self._events_to_delta(events, finished=finished)"),
        ("parser/engine/parser_engine.py:_handle_arg_chunk", "self._compute_arg_delta(idx, event.value)"),
        ("parser/engine/adapters.py", "engine_based_streaming"),
    ],
    "frontend/vllm/patches/messages.py": [
        (f"{MESSAGES}:create_messages", "self.to_chat_completion_request("),
        (f"{MESSAGES}:count_tokens", "self.to_chat_completion_request("),
        (f"{MESSAGES}:create_messages", "self.messages_full_converter("),
        (f"{OPENAI}/chat_completion/protocol.py:build_tok_params", "max_total_tokens="),
    ],
    "frontend/vllm/patches/parsers.py": [
        (PARSER, "self.tool_strict_level"),
        ("renderers/online_renderer.py", ".adjust_request("),
        (f"{PARSER}:DelegatingParser", "def parse_delta("),
    ],
    "frontend/vllm/patches/placeholders.py": [
        ("renderers/base.py", "await self._process_multimodal_async("),
        ("renderers/hf.py", "model_config = self.model_config"),
        ("renderers/online_renderer.py", "self.renderer"),
        ("entrypoints/serve/tokenize/serving.py", "self.online_renderer."),
        (CHAT, "self.online_renderer.render_chat("),
    ],
    "frontend/vllm/patches/rendering.py": [
        ("renderers/base.py", "executor=self._executor"),
        ("renderers/hf.py", "executor=self._executor"),
    ],
    "frontend/vllm/patches/thinking.py": [
        (PARSER, "def set_prompt_token_ids("),
        (CHAT, ".count_reasoning_tokens("),
    ],
    "frontend/vllm/patches/validators.py": [(f"{OPENAI}/responses/protocol.py", "ResponseOutputMessage(")],
}
"""By our file: one of vLLM's, with a class or function if only that counts, and what it must contain."""


@cache
def source_of(place):
    path, _, name = place.partition(":")
    text = (VLLM / path).read_text()
    if not name:
        return text
    nodes = (
        each
        for each in ast.walk(ast.parse(text))
        if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
    )
    return "\n".join(ast.get_source_segment(text, node) for node in nodes if node.name == name)


def without_layout(code):
    return "".join(code.split())


@pytest.mark.parametrize(
    ("ours", "place", "line"), [(ours, *each) for ours, lines in CONTRACTS.items() for each in lines]
)
def test_vllm_still_has_what_we_rely_on(ours, place, line):
    is_there = without_layout(line) in without_layout(source_of(place))
    assert is_there, f"{ours} relies on `{line}` in vLLM's {place}"


def test_the_manual_lists_each_change_and_each_has_a_contract():
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    first_cells = re.findall(r"^\| (`.*?) \|", manual, re.MULTILINE)
    listed = {name for cell in first_cells for name in re.findall(r"`(.*?\.py)`", cell)}
    root = OURS.parents[1]
    assert {name for name in listed if (OURS / name).is_file() or "/vllm/" in name} == CONTRACTS.keys()
    for folder, pattern in ((OURS, "patches/[a-z]*.py"), (root, "frontend/vllm/patches/[a-z]*.py")):
        assert {str(path.relative_to(folder)) for path in folder.glob(pattern)} <= CONTRACTS.keys()


@pytest.mark.skipif(not HAS_V1, reason="It reads both releases")
def test_each_warning_that_we_hide_is_one_that_vllm_gives():
    releases = VLLM, runner_v2.folder_of(capabilities.RELEASES[-1].version) / "vllm"
    unknown = []
    for logger, openings in each_process._ROUTINE_WARNINGS.items():
        module = Path(*logger.split(".")[1:])
        files = [each / name for each in releases for name in (f"{module}.py", module / "__init__.py")]
        text = " ".join(file.read_text() for file in files if file.is_file())
        for words in openings:  # The first or the last can be filled in as the message is logged.
            if not any(part in text for part in (words.rsplit(" ", 1)[0], words.split(" ", 1)[-1])):
                unknown.append(words)
    assert unknown == []
