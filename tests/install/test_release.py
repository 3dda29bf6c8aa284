"""The files of a release, the Python package, and the workflows that build them."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from harness import ROOT, SOURCE
from install.install_runner import OLD_PYTHONS, SYSTEM_PYTHON, TOOLS_DIRECTORY, build_release

PYTHON = os.path.realpath(sys.executable)  # outside any virtual environment


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def test_release_build_is_reproducible(release_directory, tmp_path):
    other_env = {**os.environ, "PYTHON": SYSTEM_PYTHON, "TZ": "Asia/Tokyo", "LC_ALL": "C", "PYTHONHASHSEED": "7"}
    other_env["BASE_URL"] = "http://127.0.0.1/unrelated"  # only a make argument sets the URL
    rebuilt_directory = build_release(tmp_path / "other directory", env=other_env, umask=0o077)
    assert sorted(read_files(release_directory)) == ["SHA256SUMS", "install.ps1", "install.sh", "mcpc.py", "mcpc.pyz"]
    assert read_files(rebuilt_directory) == read_files(release_directory)
    members = zipfile.ZipFile(rebuilt_directory / "mcpc.pyz").infolist()
    assert {member.date_time for member in members} == {(1980, 1, 1, 0, 0, 0)}


def test_checksums_cover_every_file(release_directory):
    result = subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd=release_directory, capture_output=True, text=True)
    assert result.stdout.splitlines() == [f"{name}: OK" for name in sorted(read_files(release_directory))[1:]]


@pytest.mark.parametrize("name", ["mcpc.py", "mcpc.pyz"])
def test_copied_file_is_a_complete_installation(release_directory, runner, name):
    runner.install_directory.mkdir(parents=True)
    shutil.copy(release_directory / name, runner.executable)
    runner.assert_call_succeeds()


def create_symlink(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def install_with_python(python, release_directory, runner):
    """Run install.sh with the interpreter `python`, and return the installed file's shebang line."""
    runner.run_command("sh", release_directory / "install.sh", MCPC_PYTHON=python)
    return os.fsdecode(runner.executable.read_bytes().partition(b"\n")[0])


def test_installed_file_has_fast_shebang_and_is_a_valid_zipapp(release_directory, runner):
    python, *arguments = install_with_python(PYTHON, release_directory, runner).split()
    assert python == f"#!{PYTHON}"
    assert len(arguments) == 1, "macOS splits the argument at spaces"
    assert arguments[0].startswith("-ISc")
    with zipfile.ZipFile(runner.executable) as archive:
        assert archive.testzip() is None
        assert archive.read("mcpc.py") == SOURCE.read_bytes()
    version_output = runner("version").stdout
    assert version_output != ""
    assert runner.run_command(PYTHON, runner.executable, "version").stdout == version_output


@pytest.mark.parametrize("directory", ["my python's", "long" * 50], ids=["spaces", "too long"])
def test_python_path_invalid_in_shebang_is_started_by_sh(release_directory, runner, directory):
    python = create_symlink(runner.home / directory / "python3", PYTHON)
    assert install_with_python(python, release_directory, runner) == "#!/bin/sh"
    runner.assert_call_succeeds()


def test_plain_flag_writes_plain_shebang(release_directory, runner):
    python = create_symlink(runner.home / "python3", PYTHON)
    runner.run_command(python, release_directory / "mcpc.py", "_pack", runner.executable, "--plain", "--no-daemon")
    assert runner.executable.read_bytes().startswith(os.fsencode(f"#!{python} -IS\n"))
    runner.assert_call_succeeds()


def test_python_upgrade_falls_back_from_stale_bytecode_to_source(release_directory, runner):
    install_with_python(PYTHON, release_directory, runner)
    zipapp_bytes = runner.executable.read_bytes()
    magic = importlib.util.MAGIC_NUMBER
    with zipfile.ZipFile(runner.executable) as archive:
        header = zipapp_bytes[: archive.infolist()[0].header_offset]
        bytecodes = [header.split(b"\n", 2)[2], *(archive.read(name)[16:] for name in ("mcpc.pyc", "__main__.pyc"))]
    for bytecode in bytecodes:
        zipapp_bytes = zipapp_bytes.replace(bytecode, bytes(len(bytecode)))
    runner.executable.write_bytes(zipapp_bytes)
    assert "bad marshal data" in runner.run_command(runner.executable, "version", exit_code=1).stderr

    other_magic = magic[:3] + b"\r"  # the same length as `magic`, both as bytes and as a literal
    replacements = [(repr(magic).encode(), repr(other_magic).encode(), 1), (b".pyc" + magic, b".pyc" + other_magic, 2)]
    for old_bytes, new_bytes, expected_count in replacements:
        assert zipapp_bytes.count(old_bytes) == expected_count
        zipapp_bytes = zipapp_bytes.replace(old_bytes, new_bytes)
    runner.executable.write_bytes(zipapp_bytes)
    runner.assert_call_succeeds()


def test_python_downgrade_reports_required_version(release_directory, runner):
    python = create_symlink(runner.home / "python3", PYTHON)
    assert "-ISc" in install_with_python(python, release_directory, runner)
    python.unlink()
    create_symlink(python, OLD_PYTHONS[1])
    assert runner.run_command(runner.executable, "version", exit_code=1).stderr == "mcpc needs Python 3.9 or later\n"


@pytest.mark.parametrize("python_directory", ["bin", "opt/python@3.x/bin", "Cellar/python@3.x/3.x.1/bin"])
def test_installation_works_after_homebrew_upgrade(release_directory, runner, python_directory):
    def link_homebrew_version(version):
        for name, path_suffix in (("bin/python3", "/bin/python3"), ("opt/python@3.x", "")):
            (homebrew_prefix / name).unlink(missing_ok=True)
            create_symlink(homebrew_prefix / name, f"../Cellar/python@3.x/{version}{path_suffix}")

    homebrew_prefix = runner.home / "brew"
    keg_directory = create_symlink(homebrew_prefix / "Cellar/python@3.x/3.x.1/bin/python3", PYTHON).parent.parent
    link_homebrew_version("3.x.1")
    shebang = install_with_python(homebrew_prefix / python_directory / "python3", release_directory, runner)
    assert shebang.startswith(f"#!{homebrew_prefix}/")
    assert "-ISc" in shebang
    assert "3.x.1" not in shebang
    keg_directory.rename(keg_directory.with_name("3.x.2"))
    link_homebrew_version("3.x.2")
    assert runner("version").stdout.startswith("mcpc ")


@pytest.mark.parametrize("name", ["mcpc.py", "mcpc.pyz"])
def test_old_python_reports_required_version(release_directory, runner, name):
    python2_stderr = runner.run_command(OLD_PYTHONS[0], release_directory / name, "version", exit_code=1).stderr
    python38_stderr = runner.run_command(OLD_PYTHONS[1], release_directory / name, "version", exit_code=1).stderr
    assert "mcpc needs Python 3.9 or later" in python2_stderr
    assert python38_stderr == "mcpc needs Python 3.9 or later\n"


def test_large_call_works_without_select_poll(release_directory, cli_without_daemon, recorder):
    """Some Python builds for macOS have no `select.poll`."""
    source = "import runpy, select, sys; del select.poll, sys.argv[0]; runpy.run_path(sys.argv[0], None, '__main__')"
    cli_without_daemon.mcpc_command = [sys.executable, "-ISc", source, release_directory / "mcpc.py"]
    cli_without_daemon.configure(s=recorder.entry)
    large_text = "exceeds the pipe buffer " * 50_000
    assert cli_without_daemon("call", "s", "echo", "-", input=f"text='{large_text}'").parse_json() == {
        "text": large_text
    }


@pytest.mark.parametrize("package_format", ["wheel", "git"])
def test_pip_installs_the_command_and_the_library(runner, tmp_path, package_format):
    def run_with_host_env(*argv):  # pip needs the host's index URL and certificates
        subprocess.run(argv, cwd=tmp_path, check=True)

    clone = tmp_path / "clone"
    venv = runner.home / "venv"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "dist", "build", "*.egg-info", "__pycache__"))
    shutil.copy(SOURCE, clone)
    pip = [sys.executable, "-m", "pip", "-qq"]
    if package_format == "wheel":
        run_with_host_env(*pip, "wheel", clone)
        (package,) = tmp_path.glob("mcpc-*-py3-none-any.whl")
        assert [name for name in zipfile.ZipFile(package).namelist() if ".dist-info/" not in name] == ["mcpc.py"]
    else:
        git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test", "--no-gpg-sign"]):
            run_with_host_env(*git, *arguments)
        package = f"git+{clone.as_uri()}"
    run_with_host_env(sys.executable, "-m", "venv", "--without-pip", venv)
    run_with_host_env(*pip, "--python", venv / "bin" / "python", "install", package)
    shutil.rmtree(clone)

    runner.install_directory = venv / "bin"
    runner.assert_call_succeeds()
    assert runner("doctor", "--json", env={"PATH": runner.install_directory}).parse_json()["problems"] == []
    module_path = runner.run_command(
        runner.install_directory / "python", "-c", "from mcpc import Client, __file__ as file; print(file)"
    ).stdout
    assert module_path.startswith(str(venv))


def test_docs_never_install_mcpc_by_package_name():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    install_by_name_pattern = re.compile(
        r"\b(?:(?:pipx?|npm|uv tool) (?:install|i|run)|npx|uvx)(?: -\S+)* mcpc(?![\w./-])"
    )
    assert [page.name for page in pages if install_by_name_pattern.search(page.read_text(encoding="utf-8"))] == []


def test_workflows_and_scripts_pass_linters():
    bin_directory = TOOLS_DIRECTORY / "main" / "bin"
    workflows = sorted(ROOT.glob(".github/workflows/*.yml"))
    assert [path.name for path in workflows] == ["release.yml", "test.yml"]
    subprocess.run(
        [bin_directory / "actionlint", "-shellcheck", bin_directory / "shellcheck", *workflows], cwd=ROOT, check=True
    )
    scripts = ["install.sh", "tests/install/tools.sh", "tests/windows/run.sh"]
    subprocess.run([bin_directory / "shellcheck", *scripts], cwd=ROOT, check=True)
