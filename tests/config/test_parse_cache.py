"""The daemon's `ConfigDocumentCache` parses each version of a config file once, even an invalid one."""

import pytest
from config.config_loader import ConfigLoader

import mcpc


@pytest.mark.parametrize("padding_size", [0, 2 * mcpc.CHUNK_SIZE])
@pytest.mark.parametrize("config_name", ["~/.config/mcpc/mcp_servers.json", "~/.cursor/mcp.json", ".mcp.json"])
def test_invalid_config_is_parsed_once_until_it_changes(tmp_path, monkeypatch, config_name, padding_size):
    loader = ConfigLoader(tmp_path)
    document_cache = mcpc.ConfigDocumentCache()
    parsed_paths = []
    parse_document = mcpc.parse_config_document

    def record_parse(content, path):
        parsed_paths.append(path)
        return parse_document(content, path)

    def list_load_errors():
        invocation = mcpc.Invocation([], str(loader.cwd), loader.env, client_io=mcpc.ClientProcessIO())
        try:
            return [str(error) for error in mcpc.Config(invocation, document_cache).load_errors]
        except mcpc.ConfigError as error:
            return [str(error)]

    monkeypatch.setattr(mcpc, "parse_config_document", record_parse)
    loader.write("~/.config/mcpc/mcp_servers.json", {"imports": ["cursor"]})
    path = loader.write(config_name, '{"mcpServers": {' + " " * padding_size)
    errors = list_load_errors()
    assert path in errors[0]
    assert list_load_errors() == errors
    assert parsed_paths.count(path) == 1
    loader.write(config_name, {"mcpServers": {}})
    assert list_load_errors() == []
    assert parsed_paths.count(path) == 2
