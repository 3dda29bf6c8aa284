"""Usage: peak_memory.py FILE COMMAND...

Runs COMMAND and writes its peak resident set size, in bytes, to FILE. A process inherits its parent's
peak, so a large test runner cannot measure this directly.
"""

import os
import sys

_, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as file:
    file.write(str(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)))
sys.exit(os.waitstatus_to_exitcode(status))
