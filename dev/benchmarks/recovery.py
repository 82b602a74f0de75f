"""The longest that any of 16 streams, or a new request, waits for a token when a simulated worker is lost."""

import argparse
import json
import signal
import time

from fleet import Traffic, cluster

FAST = ("--sim-step-ms", "30")
FAULTS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    figures = {}
    with cluster() as running:
        running.front = running.frontend()
        for role, name in ((role, name) for role in ("decode", "prefill") for name in FAULTS):
            model = f"{role}-{name}"
            lost, _ = running.simulated(model, 2, "--role", "decode", *FAST)
            if role == "prefill":
                lost = running.prefill(model)
            with Traffic(running.front.url, model=model) as load:
                lost.popen.send_signal(FAULTS[name])
                time.sleep(3)
                load.wait_for_new_answers()
            lost.popen.kill()
            longest = max(each.longest_gap for each in load.outcomes)
            figures[f"{role} worker {name}"] = {"seconds": round(longest, 2), **load.verdicts()}
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
