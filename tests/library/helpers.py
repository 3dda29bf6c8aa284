"""Helpers for the library tests."""

from servers.notifying_setup import get_entry_argv

from mcpc import Client


def create_client(entry, **options):
    """Return a `Client` that runs the command of the config `entry`."""
    return Client(get_entry_argv(entry), env=entry.get("env"), **options)


def get_text(result):
    return result["content"][0]["text"]


def trigger_notification(client, method, **params):
    """Make the notifying.py server send `notifications/{method}` with `params`."""
    client.call_tool("notify", {"method": method, "params": params})
