import urllib.error
import urllib.request


def fetch(port, path, **headers):
    """The body of a page on loopback, or the status of an error."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers=headers)
    try:
        with opener.open(request, timeout=30) as reply:
            return reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code
