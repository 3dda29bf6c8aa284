#!/bin/sh
# Installs the peers in .bench, then prints the tables. Arguments name the parts to run.
set -eu
cd "$(dirname "$0")/../.."
PATH="$PWD/.interop/node_modules/.bin:$PATH"  # the peers need Node 24
# To update the lock file: rm package-lock.json; npm install --package-lock-only --omit-lockfile-registry-resolved
if [ ! -e .bench/.ready ] || [ tests/bench/package-lock.json -nt .bench/.ready ]; then
    mkdir -p .bench
    cp tests/bench/package.json tests/bench/package-lock.json .bench/
    (cd .bench && npm ci --ignore-scripts --no-audit --no-fund --loglevel=error)
    touch .bench/.ready
fi
# This virtual environment has the Python SDK 1, which the library is compared with.
PYTHONPATH=.:tests exec .interop/legacy/bin/python -m bench.main "$@"
