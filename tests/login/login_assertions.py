"""Assertions on failed OAuth logins."""


def assert_login_fails(cli, *arguments, **options):
    """Assert that `mcpc login` with `arguments` exits with 4 and the kind `login_failed`. Return its result."""
    return cli("login", *arguments, exit_code=4, kind="login_failed", **options)
