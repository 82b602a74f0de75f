"""Usage: PYTHON -m tests.support.stand_in COMMAND...

Runs a command on the stand-in GPU, with the programs of PYTHON's environment first on PATH.
"""

import os
import sys

from tests.support.stand_in import environment

if len(sys.argv) == 1:
    sys.exit(__doc__)
try:
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment(sys.executable))
except FileNotFoundError as error:
    sys.exit(f"error: {error}")
