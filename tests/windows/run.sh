#!/bin/sh
# Runs tests/windows on Windows builds of Python, Node and PowerShell, under Wine. Arguments go to pytest.
# Needs wine, micromamba, and the Node servers of `make interop`.
set -eu
cd "$(dirname "$0")/../.."
toolchain_directory=$PWD/.windows

for executable in wine wineserver micromamba; do
    command -v "$executable" >/dev/null || { echo "make test-windows needs $executable on PATH" >&2; exit 1; }
done

export WINEPREFIX="$toolchain_directory/prefix" WINEDEBUG=-all LC_ALL=C.UTF-8
export WINEDLLOVERRIDES='mshtml,winemenubuilder.exe=' # no download of Gecko, no entries in the user's menus
unset DISPLAY WAYLAND_DISPLAY
trap 'wineserver -k || true' EXIT # terminates only the processes of this prefix
trap 'exit 1' HUP INT TERM

if [ ! -f "$toolchain_directory/.ready" ]; then
    rm -rf "$toolchain_directory"
    for package in python=3.12 nodejs=22 powershell=7; do
        micromamba create -q -y --platform win-64 --override-channels -c conda-forge -p "$toolchain_directory/${package%=*}" "$package"
    done
    rm -r "$toolchain_directory/python/lib" # pip in the Unix layout; on Windows, lib conflicts with Lib
    "${PYTHON:-python3}" -m pip install -qq --no-compile --target "$toolchain_directory/python/Lib/site-packages" \
        --python-version 3.12 --platform win_amd64 --only-binary :all: -c tests/requirements.txt pytest colorama
    WINEDLLOVERRIDES="mscoree,$WINEDLLOVERRIDES" wine winecfg -v win10 >"$toolchain_directory/setup.log" 2>&1
    touch "$toolchain_directory/.ready"
fi

export WINEPATH="Z:$toolchain_directory/python;Z:$toolchain_directory/nodejs;Z:$toolchain_directory/powershell/powershell"
[ $# -gt 0 ] || set -- tests/windows
# Python under Wine can use a pipe for its streams, but not every file type.
echo 1 >"$toolchain_directory/status"
{ wine "$toolchain_directory/python/python.exe" -m pytest -q "$@" </dev/null 2>&1 && echo 0 >"$toolchain_directory/status"; } | cat
exit "$(cat "$toolchain_directory/status")"
