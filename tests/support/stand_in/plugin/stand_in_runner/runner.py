"""Writes into the results of Model Runner V2 what its kernels would have. All of its own code still runs.

A draft is known if the scheduler sent its tokens, or if the host copied them into the step's inputs or
into the tensor that the speculator returned. One that a kernel should have written is whatever the memory
held, and so is rejected.
"""

from dataclasses import dataclass, field
from functools import wraps
from types import SimpleNamespace

import numpy as np

from stand_in_runner.answers import Answer

NO_TOKEN = -1
CONFIDENCE = 0.7
"""What adaptive verification is told of every draft token."""


@dataclass
class Request:
    answer: Answer
    proposed: list[int] = field(default_factory=list)
    """By the speculator, in the last step."""
    scheduled: list[int] = field(default_factory=list)
    """By the scheduler, for this step. They are placeholders unless it has a drafter of its own."""

    def draft(self, width):
        is_real = self.scheduled and self.scheduled[0] != NO_TOKEN
        tokens = (self.scheduled if is_real else self.proposed)[:width]
        return tokens[: tokens.index(NO_TOKEN)] if NO_TOKEN in tokens else tokens


_requests: dict[str, Request] = {}


def patch(runner_class):
    for name, amend in {
        "add_requests": _note_requests,
        "_remove_request": _forget_request,
        "prepare_inputs": _blank_inputs,
        "sample": _make_up_tokens,
        "_get_num_drafted_and_verified": _count_drafts,
    }.items():
        setattr(runner_class, name, _followed_by(getattr(runner_class, name), amend))


def _followed_by(function, amend):
    @wraps(function)
    def amended(*arguments, **keywords):
        result = function(*arguments, **keywords)
        amend(result, *arguments)
        return result

    amended.amend = amend
    return amended


def on_host(tensor):
    """The stand-in's memory is the host's, so NumPy can read and write a CUDA tensor in place."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), False),
        "shape": tuple(tensor.shape),
        "strides": tuple(size * stride for stride in tensor.stride()),
        "typestr": f"<{'f' if tensor.is_floating_point() else 'i'}{size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _note_requests(_, runner, scheduler_output):
    for new in scheduler_output.scheduled_new_reqs:
        params, tokens = new.sampling_params, new.prefill_token_ids
        answer = Answer(
            prompt=tokens[: new.prompt_len],
            recorded=params.trace_decode_token_ids or (),
            stop_tokens=params.all_stop_token_ids,
            position=len(tokens) - new.prompt_len,  # A preempted request comes back with its output.
        )
        _requests[new.req_id] = Request(answer)
        if adaptive := runner.adaptive_verification:
            on_host(adaptive._confidence_probs)[runner.req_states.req_id_to_index[new.req_id]] = CONFIDENCE
    for request_id, tokens in scheduler_output.scheduled_spec_decode_tokens.items():
        _requests[request_id].scheduled = tokens


def _forget_request(_, runner, request_id):
    _requests.pop(request_id, None)


def _widths(batch):
    """How many drafts each request verifies. Adaptive verification runs fewer than were scheduled."""
    if batch.num_draft_tokens_per_req is None:
        return np.zeros(batch.num_reqs, np.int32)
    trimmed = batch.num_scheduled_tokens - np.diff(batch.query_start_loc_np[: batch.num_reqs + 1])
    return batch.num_draft_tokens_per_req - trimmed


def _blank_inputs(batch, *_):
    on_host(batch.input_ids)[0] = NO_TOKEN


def _drafts(batch):
    widths, inputs = _widths(batch).tolist(), on_host(batch.input_ids)
    if inputs[0] != NO_TOKEN:
        starts = (batch.query_start_loc_np + 1).tolist()
        return [inputs[start : start + width].tolist() for start, width in zip(starts, widths, strict=False)]
    return [_requests[each].draft(width) for each, width in zip(batch.req_ids, widths, strict=True)]


def _make_up_tokens(result, runner, hidden_states, batch, *_):
    output = result[0]
    sampled = on_host(output.sampled_token_ids)
    last_sampled = on_host(runner.req_states.last_sampled_tokens)
    has_prompt = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens >= batch.prefill_len_np
    counts = np.zeros(batch.num_reqs, np.int32)
    for row, draft in enumerate(_drafts(batch)):
        if has_prompt[row]:
            tokens = _requests[batch.req_ids[row]].answer.step(draft[: sampled.shape[1] - 1])
            counts[row] = len(tokens)
            sampled[row, : len(tokens)] = tokens
            last_sampled[batch.idx_mapping_np[row]] = tokens[-1]
    on_host(output.num_sampled)[:] = counts
    logits = _widths(batch) + 1
    on_host(output.num_rejected)[:] = np.where(has_prompt, logits - counts, 0)
    if output.logprobs_tensors is not None:
        _make_up_logprobs(output.logprobs_tensors, sampled, counts, np.cumsum([0, *logits]))
    _watch(runner.speculator)


def _make_up_logprobs(tensors, sampled, counts, first_rows):
    """The model is certain of each token."""
    token_ids = on_host(tensors.logprob_token_ids)
    token_ids[:] = 0
    for tokens, count, first in zip(sampled, counts, first_rows, strict=False):
        token_ids[first : first + count] = tokens[:count, None]
    on_host(tensors.logprobs)[:] = 0
    on_host(tensors.selected_token_ranks)[:] = 1
    if tensors.cu_num_generated_tokens_tensor is not None:
        on_host(tensors.cu_num_generated_tokens_tensor)[:] = first_rows


def _count_drafts(result, runner, batch):
    for counts in result:
        if counts is not None:
            on_host(counts)[:] = [len(draft) for draft in _drafts(batch)]


def _watch(speculator):
    """A worker may replace the speculator or its `propose` at any time, so each step looks."""
    if speculator is not None and getattr(speculator.propose, "amend", None) is not _note_drafts:
        speculator.propose = _followed_by(speculator.propose, _note_drafts)


def _note_drafts(drafts, batch=None, *_):
    if batch is None:  # A dummy run, which passes keywords.
        return
    for request_id, tokens in zip(batch.req_ids, on_host(drafts).tolist(), strict=False):
        if request := _requests.get(request_id):
            request.proposed = tokens
