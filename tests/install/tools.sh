#!/bin/sh
# Installs the dependencies of tests/install from conda-forge into .interop/tools.
set -eu
cd "$(dirname "$0")/../.."

create_environment() {
    directory=.interop/tools/$1
    shift
    rm -rf "$directory"
    micromamba create -q -y --override-channels -c conda-forge -p "$PWD/$directory" "$@"
}

create_environment main powershell=7 actionlint=1.7 shellcheck
create_environment python2.7 python=2.7
create_environment python3.8 python=3.8
create_environment python3.9 python=3.9
