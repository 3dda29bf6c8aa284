"""`request`, which sends any protocol method."""


def test_notification_has_no_id_and_awaits_no_response(cli_with_daemon, recorder):
    cli_with_daemon.configure(s=recorder.entry)
    cli_with_daemon("request", "s", "notifications/roots/list_changed")
    assert cli_with_daemon("request", "s", "ping").stdout == "{}\n"
    [notification] = recorder.list_received("notifications/roots/list_changed")
    assert "id" not in notification
