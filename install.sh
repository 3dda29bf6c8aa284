#!/bin/sh
# Installs mcpc for the current user, or upgrades it. Requires only Python 3.9 or later.
#
#   MCPC_BASE_URL     the base URL of mcpc.py and SHA256SUMS (default: this script's directory, then the release's URL)
#   MCPC_INSTALL_DIR  the installation directory (default: ~/.local/bin)
#   MCPC_PYTHON       the interpreter that runs mcpc (default: the first 3.11 or later on PATH, then 3.9 or 3.10)

# The shell parses up to the closing brace before it executes anything, so a truncated download has no effect.
{
set -eu

# `make dist BASE_URL=...` sets this value.
release_url=''

# Usage: exit_with_error MESSAGE [HINT]
exit_with_error() {
    printf 'error: %s\n' "$1" >&2
    [ $# -lt 2 ] || printf 'hint: %s\n' "$2" >&2
    exit 1
}

quote_argument() {
    case $1 in
        *[!A-Za-z0-9_./-]*) printf "'%s'" "$(printf %s "$1" | sed "s/'/'\\\\''/g")" ;;
        *) printf %s "$1" ;;
    esac
}

# Print "STATUS:DETAIL" for the interpreter $1, or fail if it is older than 3.9. STATUS is "preferred" or "supported"
# with the base interpreter's path, since a shim is slow and a virtual environment may be deleted, or "incomplete"
# with an error message.
probe_interpreter() {
    "$1" -Ic '
import os, sys
if sys.version_info < (3, 9):
    sys.exit(1)
from importlib.util import find_spec
base = os.path.join(sys.base_prefix, "bin", "python%d.%d" % sys.version_info[:2])
path = base if sys.prefix != sys.base_prefix and os.path.exists(base) else sys.executable
if not os.access(path, os.X_OK):
    sys.exit(1)
missing = ", ".join(name for name in ("http", "json", "queue", "shutil", "zipfile") if not find_spec(name))
if missing:
    result = "incomplete:%s has an incomplete standard library (missing modules: %s)" % (path, missing)
else:
    result = ("preferred:" if sys.version_info >= (3, 11) else "supported:") + path
sys.stdout.buffer.write(os.fsencode(result))' </dev/null 2>/dev/null
}

# Set $python. Version 3.11 or later is preferred: older ones lack tomllib, and the 3.9 of macOS also lacks TLS 1.3.
find_python() {
    if [ -n "${MCPC_PYTHON:-}" ]; then
        set -- "$MCPC_PYTHON"
    else
        set -- python3 python python3.15 python3.14 python3.13 python3.12 python3.11 python3.10 python3.9
    fi
    python=''
    incomplete_message=''
    for name; do
        probe_result=$(probe_interpreter "$name") || continue
        case $probe_result in
            preferred:*)
                python=${probe_result#*:}
                return
                ;;
            supported:*) python=${python:-${probe_result#*:}} ;;
            incomplete:*) incomplete_message=${incomplete_message:-${probe_result#*:}} ;;
        esac
    done
    [ -z "$python" ] || return 0
    [ -z "$incomplete_message" ] || exit_with_error "$incomplete_message" \
        "python3-minimal is not sufficient; on Debian or Ubuntu, run 'apt-get install python3', or set MCPC_PYTHON to another interpreter"
    [ -z "${MCPC_PYTHON:-}" ] || exit_with_error "MCPC_PYTHON is '$MCPC_PYTHON', but mcpc needs Python 3.9 or later" \
        "set MCPC_PYTHON to the path of a supported interpreter, or unset it"
    exit_with_error "mcpc needs Python 3.9 or later, and none is on PATH" "install Python, or set MCPC_PYTHON to its path"
}

check_target_is_replaceable() {
    [ -e "$target_path" ] || [ -h "$target_path" ] || return 0
    if [ ! -f "$target_path" ] || ! LC_ALL=C grep -q 'mcpc: use any MCP server' "$target_path"; then
        exit_with_error "'$target_path' is another program, not mcpc" \
            "remove it, or set MCPC_INSTALL_DIR to another directory"
    fi
}

# access(2) reports a noexec mount, whereas the `test -x` of some shells reads only the file mode.
check_directory_allows_execution() {
    : >"$temp_directory/probe"
    "$python" -ISc 'import os, sys; os.chmod(sys.argv[1], 0o700); sys.exit(not os.access(sys.argv[1], os.X_OK))' \
        "$temp_directory/probe" </dev/null ||
        exit_with_error "cannot execute files in '$install_directory': its file system is mounted noexec; nothing was installed" \
            "set MCPC_INSTALL_DIR to a directory on another file system, or remount this one with the exec option"
}

# Usage: download_file BASE_URL NAME
download_file() {
    url=${1%/}/$2
    if command -v curl >/dev/null; then
        curl -gfsSL -o "$temp_directory/$2" "$url" </dev/null && return
    elif command -v wget >/dev/null; then
        wget -q -O "$temp_directory/$2" "$url" </dev/null && return
    else
        exit_with_error "cannot download $url without curl or wget" "install curl or wget"
    fi
    exit_with_error "cannot download $url" "check the network connection, or set MCPC_BASE_URL to the URL of a release"
}

has_local_sources() {
    # When this script is piped, $0 is the shell, and an mcpc.py in the working directory is untrusted.
    [ "${0%.sh}" != "$0" ] && [ -f "$0" ] && [ -f "$script_directory/mcpc.py" ] || return 1
    # Only a git clone has no SHA256SUMS, and its installer has no $release_url.
    [ -f "$script_directory/SHA256SUMS" ] || [ -z "$release_url" ]
}

fetch_sources() {
    script_directory=$(dirname -- "$0")
    base_url=${MCPC_BASE_URL:-$release_url}
    if [ -z "${MCPC_BASE_URL:-}" ] && has_local_sources; then
        cp -- "$script_directory/mcpc.py" "$temp_directory/"
        [ ! -f "$script_directory/SHA256SUMS" ] || cp -- "$script_directory/SHA256SUMS" "$temp_directory/"
    elif [ -n "$base_url" ]; then
        download_file "$base_url" SHA256SUMS
        download_file "$base_url" mcpc.py
    else
        exit_with_error "mcpc.py was not found in this script's directory" "set MCPC_BASE_URL to the URL of a release"
    fi
}

verify_checksum() {
    [ -f "$temp_directory/SHA256SUMS" ] || return 0
    checksum=$("$python" -ISc 'import hashlib, sys; print(hashlib.sha256(sys.stdin.buffer.read()).hexdigest())' <"$temp_directory/mcpc.py")
    grep -q "^$checksum [ *]mcpc\.py\$" "$temp_directory/SHA256SUMS" ||
        exit_with_error "mcpc.py does not match its checksum in SHA256SUMS; nothing was installed" \
            "download the release again"
}

pack_executable() {
    "$python" -IS "$temp_directory/mcpc.py" _pack "$temp_directory/mcpc" --no-daemon "$@" </dev/null &&
        version=$("$temp_directory/mcpc" version --no-daemon </dev/null)
}

# Replace the installed executable only after the new one has run successfully.
install_executable() {
    pack_executable 2>/dev/null || pack_executable --plain ||
        exit_with_error "the new mcpc does not run on $python; nothing was installed" \
            "set MCPC_PYTHON to another interpreter"
    mv -f "$temp_directory/mcpc" "$target_path"
}

print_summary() {
    printf 'Installed %s as %s, on %s\n' "$version" "$target_path" "$python"
    case :$PATH: in
        *:"$install_directory":* | *:"$install_directory"/:*)
            resolved_path=$(command -v mcpc) || resolved_path=$target_path
            [ "$(dirname "$resolved_path")" = "$install_directory" ] ||
                printf 'warning: another mcpc executable comes first on PATH: %s\n' "$resolved_path"
            ;;
        *)
            # shellcheck disable=SC2016
            printf 'hint: the directory is not on PATH; add this line to your shell profile:\n  export PATH=%s:"$PATH"\n' \
                "$(quote_argument "$install_directory")"
            ;;
    esac
    printf 'To upgrade, run the installer again. To uninstall:\n  %s daemon stop; rm %s\n' \
        "$(quote_argument "$target_path")" "$(quote_argument "$target_path")"
}

[ $# -eq 0 ] ||
    exit_with_error "install.sh takes no arguments" "set MCPC_BASE_URL, MCPC_INSTALL_DIR or MCPC_PYTHON instead"
case $(uname -s) in
    MINGW* | MSYS*)
        exit_with_error "install.sh does not support Windows" "run install.ps1; the mcpc that it installs also works in this shell"
        ;;
esac
find_python
[ -n "${MCPC_INSTALL_DIR:-}${HOME:-}" ] || exit_with_error "variable HOME is not set" "set MCPC_INSTALL_DIR to a directory"
install_directory=${MCPC_INSTALL_DIR:-$HOME/.local/bin}
case $install_directory in
    /*) ;;
    \~/*) install_directory=${HOME:-}/${install_directory#??} ;;
    *) install_directory=$PWD/$install_directory ;;
esac
install_directory=${install_directory%/}
target_path=$install_directory/mcpc
check_target_is_replaceable

# Build in the installation directory, so that the last step is an atomic rename and /tmp may be mounted noexec.
temp_directory=$(mkdir -p "$install_directory" 2>/dev/null && mktemp -d "$install_directory/.mcpc.XXXXXX" 2>/dev/null) ||
    exit_with_error "cannot write to directory '$install_directory'" "set MCPC_INSTALL_DIR to a writable directory"
trap 'rm -rf "$temp_directory"' EXIT
trap 'exit 1' HUP INT TERM
check_directory_allows_execution
fetch_sources
verify_checksum
install_executable
print_summary
}
