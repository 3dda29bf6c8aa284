"""The machine's config on Windows: its directory, its owner and its policy. No test writes to ProgramData."""

import ctypes
import json
import os
import winreg

import pytest

import mcpc

ADMINISTRATORS_SID = "S-1-5-32-544"
SYSTEM_SID = "S-1-5-18"
USERS_SID = "S-1-5-32-545"
CSIDL_COMMON_APPDATA = 0x23


@pytest.fixture
def set_owner(monkeypatch):
    """A function that sets the SID that GetNamedSecurityInfoW reports, since Wine cannot change a file's owner."""
    advapi32 = ctypes.WinDLL("advapi32")
    get_security_info = advapi32.GetNamedSecurityInfoW
    load_library = ctypes.WinDLL
    monkeypatch.setattr(ctypes, "WinDLL", lambda name: advapi32 if name == "advapi32" else load_library(name))

    def set_reported_owner(sid):
        def get_info_with_owner(path, object_type, info_flags, owner_pointer, *arguments):
            error_code = get_security_info(path, object_type, info_flags, owner_pointer, *arguments)
            assert advapi32.ConvertStringSidToSidW(sid, owner_pointer)
            return error_code

        advapi32.GetNamedSecurityInfoW = get_info_with_owner

    return set_reported_owner


@pytest.fixture
def machine_config_path(cli_environment, recorder, tmp_path, monkeypatch):
    """A machine config in a temporary directory. It defines the server `s`, and denies its tool `delete`."""
    path = tmp_path / "Program Data é" / "mcp_servers.json"
    path.parent.mkdir()
    recorder.set_tools({"echo": {"type": "object"}, "delete": {"type": "object"}})
    policy = {"onlyTheseServers": True, "denyTools": ["s/delete"], "auditLog": str(tmp_path / "audit.jsonl")}
    path.write_text(json.dumps({"mcpServers": {"s": recorder.entry}, "policy": policy}, indent=1), "utf-16")
    monkeypatch.setenv("WINEUSERNAME", "user")  # Wine's GetUserNameW reads it, and `cli_environment` unsets it
    monkeypatch.setattr(mcpc, "MACHINE_CONFIG_DIRECTORY", str(path.parent))
    monkeypatch.setattr(mcpc, "MACHINE_CONFIG_PATH", str(path))
    return path


def test_directory_is_read_from_registry_and_not_from_environment(monkeypatch, tmp_path):
    program_data = ctypes.create_unicode_buffer(260)
    assert ctypes.windll.shell32.SHGetFolderPathW(None, CSIDL_COMMON_APPDATA, None, 0, program_data) == 0
    for name in ("ProgramData", "ALLUSERSPROFILE", "SystemDrive"):
        monkeypatch.setenv(name, str(tmp_path))
    assert mcpc.get_machine_config_directory() == f"{program_data.value}\\mcpc"

    query_value = winreg.QueryValueEx
    monkeypatch.setattr(winreg, "QueryValueEx", lambda *arguments: (f"{query_value(*arguments)[0]}2", winreg.REG_SZ))
    assert mcpc.get_machine_config_directory() == f"{program_data.value}2\\mcpc"


def test_only_administrators_and_system_may_own_file(machine_config_path, set_owner):
    for sid in (ADMINISTRATORS_SID, SYSTEM_SID):
        set_owner(sid)
        assert mcpc.load_machine_config().error is None
    assert not mcpc.is_owned_by_administrators(f"{machine_config_path}.missing")

    set_owner(USERS_SID)
    with pytest.raises(mcpc.McpcError, match="must be Administrators or SYSTEM") as error_info:
        mcpc.Client("s").connect()
    assert error_info.value.kind == "invalid_policy"


def test_policy_is_enforced_and_audited(machine_config_path, set_owner, recorder, tmp_path):
    set_owner(ADMINISTRATORS_SID)
    with mcpc.Client("s") as client:
        client.call_tool("echo")
        with pytest.raises(mcpc.McpcError) as error_info:
            client.call_tool("delete")
    assert error_info.value.kind == "tool_denied"
    assert [call["name"] for call in recorder.list_calls()] == ["echo"]
    with pytest.raises(mcpc.McpcError, match="the machine policy rejects"):
        mcpc.Client("http://127.0.0.1:1/mcp").connect()
    events = [json.loads(line)["event"] for line in (tmp_path / "audit.jsonl").read_bytes().splitlines()]
    assert events == ["call", "outcome", "denied", "denied"]


def test_config_flag_names_file_in_any_letter_case(machine_config_path, set_owner):
    set_owner(ADMINISTRATORS_SID)
    with mcpc.Client("s", config=str(machine_config_path).upper().replace(os.sep, "/")) as client:
        assert [tool["name"] for tool in client.list_tools()] == ["echo"]
