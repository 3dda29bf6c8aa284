"""A mock password manager. Usage: oauth_vault.py DIRECTORY [ARGUMENT...]

It appends a line to DIRECTORY/runs, then prints DIRECTORY/secret, or fails if that file does not exist.
"""

import json
import os
import sys

directory, *arguments = sys.argv[1:]
helper_variables = {name: value for name, value in os.environ.items() if name.startswith("CLAUDE_CODE_MCP")}
with open(os.path.join(directory, "runs"), "a") as run_log:
    print(json.dumps({"arguments": arguments, "cwd": os.getcwd(), "env": helper_variables}), file=run_log)
try:
    with open(os.path.join(directory, "secret")) as file:
        print(file.read())
except FileNotFoundError:
    sys.exit("the vault is locked")
