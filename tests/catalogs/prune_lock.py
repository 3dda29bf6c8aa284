"""Prunes package-lock.json to the packages that the servers load to list their tools, about a third of them.

After changing package.json, write a complete lock file in this directory:
    rm package-lock.json; npm install --package-lock-only --omit-lockfile-registry-resolved
Then, from the repository root:
    CATALOGS_LOADED=/tmp/loaded make test-catalogs; python3 tests/catalogs/prune_lock.py /tmp/loaded
"""

import json
import re
import sys
from pathlib import Path

lock_path = Path(__file__).with_name("package-lock.json")
lock = json.loads(lock_path.read_text())
loaded_paths = {
    "",
    *re.findall(r"(?m)(?:^|/)(node_modules/(?:.*/node_modules/)?(?:@[^/]+/)?[^/]+)", Path(sys.argv[1]).read_text()),
}


def resolve_package_path(name, importer_path):
    """Return the path at which Node finds the package `name` for the package at `importer_path`."""
    while (path := f"{importer_path}/node_modules/{name}".lstrip("/")) not in lock["packages"] and importer_path:
        importer_path = importer_path.rpartition("/node_modules/")[0]
    return path


loaded_packages = {path: package for path, package in lock["packages"].items() if path in loaded_paths}
for package_path, package in loaded_packages.items():
    for dependency_key in package.keys() & {"dependencies", "peerDependencies", "optionalDependencies"}:
        package[dependency_key] = {
            name: version_range
            for name, version_range in package[dependency_key].items()
            if resolve_package_path(name, package_path) in loaded_paths
        }
lock_path.write_text(json.dumps({**lock, "packages": loaded_packages}, indent=2) + "\n")
