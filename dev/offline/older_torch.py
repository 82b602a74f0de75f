"""A vLLM plugin that adds what vLLM calls and PyTorch 2.11 lacks. It leaves a later PyTorch alone."""

import inspect
import operator
from typing import Any

import torch
from torch.fx.passes import split_module as splitting

_split_module = splitting.split_module


def register() -> None:
    if not hasattr(torch.accelerator, "empty_host_cache"):
        torch.accelerator.empty_host_cache = torch._C._host_emptyCache
    if "tuple_return" not in inspect.signature(_split_module).parameters:
        splitting.split_module = _split_into_tuples


def _split_into_tuples(*args: Any, tuple_return: bool = False, **kwargs: Any) -> torch.fx.GraphModule:
    parent = _split_module(*args, **kwargs)
    if tuple_return:
        for call in parent.graph.find_nodes(op="call_module"):
            _return_a_tuple(parent, call)
        parent.recompile()
    return parent


def _return_a_tuple(parent: torch.fx.GraphModule, call: torch.fx.Node) -> None:
    """A submodule with one result returns it bare. Its callers now take it out of a tuple of one."""
    child = parent.get_submodule(call.target)
    output = child.graph.output_node()
    [result] = output.args
    if isinstance(result, tuple):
        return
    output.update_arg(0, (result,))
    child.recompile()
    users = list(call.users)
    with parent.graph.inserting_after(call):
        unpacked = parent.graph.call_function(operator.getitem, (call, 0))
    for user in users:
        user.replace_input_with(call, unpacked)
