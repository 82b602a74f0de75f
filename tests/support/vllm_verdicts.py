"""Asks the installed vLLM, in a process of its own, which command lines it accepts. No engine starts."""

import json
import sys
from pathlib import Path
from typing import Any, get_args

from tests.support import warm


def ask_vllm(launches: dict[str, list[str]], flags: list[list[str]], scratch: Path) -> dict[str, Any]:
    """Each of `launches` becomes a whole engine config. Each of `flags` is only parsed."""
    answer = scratch / "verdicts.json"
    question = scratch / "question.json"
    question.write_text(json.dumps([launches, flags, str(answer)]))
    warm.run(__name__, question)
    return json.loads(answer.read_text())


def _answer(launches: dict[str, list[str]], flags: list[list[str]], answer: str) -> None:
    from draftlane.engines.vllm import environment

    environment.prepare({})
    from dataclasses import fields

    from vllm import envs
    from vllm.config import SpeculativeConfig
    from vllm.config.speculative import SpeculativeMethod
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(allow_abbrev=False))

    def verdict(argv: list[str]) -> dict[str, Any]:
        try:
            config = AsyncEngineArgs.from_cli_args(parser.parse_args(argv)).create_engine_config()
        except Exception as error:
            return {"refusal": repr(error)}
        speculation = config.speculative_config
        drafter = speculation and speculation.draft_model_config
        return {
            "method": speculation and speculation.method,
            "drafter_class": drafter and drafter.architectures[0],
            "context": config.model_config.max_model_len,
        }

    result = {
        "launches": {name: verdict(argv) for name, argv in launches.items()},
        "unparsed": [word for argv in flags for word in parser.parse_known_args(argv)[1]],
        "keys": [field.name for field in fields(SpeculativeConfig) if field.init],
        "methods": get_args(SpeculativeMethod),
        "variables": list(envs.environment_variables),
    }
    Path(answer).write_text(json.dumps(result))


if __name__ == "__main__":
    _answer(*json.loads(Path(sys.argv[1]).read_text()))
