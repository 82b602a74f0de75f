"""Does the launch ask for something that only another release of vLLM has?"""

from draftlane.engines.vllm.command_line import speculative_options
from draftlane.engines.vllm.plan.capabilities import RELEASES, V0_32, VERSION_VARIABLE, Capabilities
from draftlane.engines.vllm.plan.context import CheckContext
from draftlane.planning.finding import Finding, Findings, error, warning
from draftlane.planning.hardware import Hardware
from draftlane.speculation.methods import Method

_ARCTIC_ONLY = ("suffix_decoding_max_spec_factor", "suffix_decoding_min_token_prob")
_RUNNER_VARIABLE = "VLLM_USE_V2_MODEL_RUNNER"


def known_version(context: CheckContext) -> Findings:
    version = context.software.unknown_version
    if version and not version.startswith(f"{context.vllm.version}."):
        known = ", ".join(release.version for release in RELEASES)
        problem = f"the installed version is {version}, and Draftlane is tested with {known}"
        yield warning("vLLM", problem, f"it is treated as {context.vllm.version}, and may not work")


def has_method(context: CheckContext) -> Findings:
    method = context.method
    if method is None or method.is_checked:
        return
    others = [release for release in RELEASES if method in release.methods]
    if others and context.vllm not in others:
        yield _only_in(others[-1], "--speculate", f"no method {method}", context, "choose another method")
    else:
        problem = f"Draftlane checks nothing about a drafter for {method}"
        yield warning("--speculate", problem, "the governor sets its depth, and vLLM has the last word")


def has_keys(context: CheckContext) -> Findings:
    for key in sorted(context.options.keys() - context.vllm.speculative_keys):
        if others := [release for release in RELEASES if key in release.speculative_keys]:
            yield _only_in(others[-1], key, "no such key", context)
    for key, _, fix in speculative_options.unknown(context.options):
        yield warning(key, "no release of vLLM that Draftlane knows takes this, so it is passed on", fix)


def heeds_settings(context: CheckContext) -> Findings:
    planned = context.vllm
    if planned.lookups_on_device and context.method is Method.SUFFIX:
        for key in _ARCTIC_ONLY:
            if key in context.options:
                yield warning(key, f"vLLM {planned.version} ignores it", "leave it out")
    if not planned.has_runner_v1 and context.env.get(_RUNNER_VARIABLE) == "0":
        problem = f"it is 0, and vLLM {planned.version} has only Model Runner V2"
        yield warning(_RUNNER_VARIABLE, problem, "unset it")


def _only_in(
    other: Capabilities, field: str, lack: str, context: CheckContext, fix: str = "leave it out"
) -> Finding:
    """A release without a table of its own may have it all the same."""
    if (other is V0_32) == (context.hardware is Hardware.CPU):  # Setup has such a build.
        fix += f", or set up vLLM {other.version} with {VERSION_VARIABLE}={other.version}"
    finding = warning if context.software.unknown_version else error
    return finding(field, f"vLLM {context.vllm.version} has {lack}, and {other.version} has", fix)
