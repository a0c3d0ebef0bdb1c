"""Run a command and write its peak memory in GB to a file: peak_memory.py FILE COMMAND...

On Linux a child's peak starts at its parent's, so the parent has to be as small as this script.
"""

import resource
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    status = subprocess.call(sys.argv[2:])
    Path(sys.argv[1]).write_text(
        str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20)
    )
    sys.exit(status)
