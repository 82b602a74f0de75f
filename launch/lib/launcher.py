"""Runs this checkout's launcher, which may not be installed yet."""

import sys
from pathlib import Path

if __name__ == "__main__":
    checkout = Path(__file__).resolve().parents[2]
    sys.path.insert(0, str(checkout / "components"))

    from draftlane.launcher.main import main

    sys.exit(main(checkout))
