"""Runs the stage that `training.run` names on standard input, and writes its result, or why it failed."""

import os
import pickle
import sys
import traceback
from importlib import import_module

from draftlane.engines.vllm import environment
from draftlane.errors import DraftlaneError, root_cause
from draftlane.tuning.progress import Progress


def main() -> int:
    name, args, deadline, result, log = pickle.load(sys.stdin.buffer)
    result.unlink(missing_ok=True)
    progress = Progress("Loading", deadline=deadline, file=os.fdopen(os.dup(sys.stderr.fileno()), "w"))
    with log.open("ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    try:
        environment.prepare(args.engine.env)
        stage = import_module(f"draftlane.training.stages.{name}")
        result.write_text(stage.run(args, deadline, progress).model_dump_json())
    except Exception as error:
        progress.close()
        traceback.print_exc()
        cause = root_cause(error)
        kind = "" if isinstance(cause, DraftlaneError) else f"Could not {name}. {type(cause).__name__}: "
        result.write_text(kind + " ".join(str(cause).split()))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
