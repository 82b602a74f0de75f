"""Renders a small prompt on the main loop. In vLLM's one thread it would wait behind every large one."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import current_thread, main_thread
from typing import Any

from draftlane.frontend.vllm.patches import override


def render_small_prompts_at_once(renderer: Any) -> None:
    """Large ones come from the side loop, and still go to that thread."""
    in_thread = renderer._executor.submit

    def submit(work: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        if current_thread() is not main_thread():
            return in_thread(work, *arguments, **options)
        done: Future[Any] = Future()
        done.set_result(work(*arguments, **options))
        return done

    override(renderer._executor, "submit", submit)
