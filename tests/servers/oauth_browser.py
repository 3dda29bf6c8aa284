"""A mock for BROWSER that grants every authorization: it opens a URL and follows the redirects.

If BROWSER_LOG is set, it first appends the URL to that file.
"""

import os
import sys
import urllib.request


def visit_url(url):
    """Open `url` and return the body of the final page."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=60) as page:
        return page.read().decode()


if __name__ == "__main__":
    if "BROWSER_LOG" in os.environ:
        with open(os.environ["BROWSER_LOG"], "a") as log:
            print(sys.argv[1], file=log)
    try:
        visit_url(sys.argv[1])
    except OSError as error:  # after a nonzero exit code, `webbrowser` would try other browsers
        print(error, file=sys.stderr)
