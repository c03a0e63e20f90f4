"""What stands between a browser and MLflow's server: it shows reports, keeps views, and has no assistant."""

import contextlib
import http.client
import shutil
import socket
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

# A new browser would give a quarter of the window to a chat panel, and fall back to the GenAI pages after one click.
_DEFAULTS = b"""<script>try {
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] = "true";
localStorage["mlflow.workflowType_v1"] = '"machine_learning"';
} catch {}</script>"""
# The UI loads a saved view only from an address with no search in it, and then writes the view's search there. So
# after Back or a reload the columns would be gone. This hides the search until the view has loaded.
_KEEP_VIEW = b"""<script>{
const replace = history.replaceState.bind(history);
let held = null;
const hide = () => {
  const [route, query] = location.hash.split("?"), given = new URLSearchParams(query), kept = new URLSearchParams();
  held = given.has("viewStateShareKey") && given.has("orderByKey") ? location.href : null;
  for (const key of ["viewStateShareKey", "workflowType", "compareRunsMode"])
    if (given.has(key)) kept.set(key, given.get(key));
  if (held) replace(history.state, "", `${route}?${kept}`);
};
history.replaceState = (state, title, url) => {
  if (!held || !String(url).includes("orderByKey")) return replace(state, title, url);
  replace(state, title, held);
  held = null;
  setTimeout(() => dispatchEvent(new PopStateEvent("popstate", {state})));  // or the UI keeps the view's own order
};
addEventListener("popstate", event => event.isTrusted && hide());
hide();
}</script>"""
# MLflow sends artifacts as downloads, lest a script in one run as its own. A sandbox shuts scripts out too.
_AS_PAGE = {
    "content-type": "text/html; charset=utf-8",
    "content-disposition": "inline",
    "content-security-policy": "sandbox",
}
_OF_ONE_HOP = ("connection", "keep-alive", "transfer-encoding")


class Proxy(ThreadingHTTPServer):
    def __init__(self, listener: socket.socket, upstream: Path) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.upstream = listener, upstream


def answers(upstream: Path) -> bool:
    with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(_connect(upstream)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == HTTPStatus.OK
    return False


def _connect(upstream: Path) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as unix:
        unix.connect(str(upstream))
        connection.sock = unix.dup()
    return connection


class _Handler(BaseHTTPRequestHandler):
    server: Proxy

    def handle(self) -> None:
        with contextlib.suppress(OSError, http.client.HTTPException):  # either side has gone
            super().handle()

    def _forward(self) -> None:
        length = self.headers.get("Content-Length", "0")
        # It would call model providers and run commands, for anyone who can reach the port.
        if "/mlflow/assistant" in unquote(self.path.partition("?")[0]):
            self.send_error(HTTPStatus.NOT_FOUND, "The assistant is turned off")
        elif not length.isdecimal() or "Transfer-Encoding" in self.headers:
            self.send_error(HTTPStatus.LENGTH_REQUIRED)
        else:
            # With the browser's Host and Origin, which MLflow checks.
            headers = {name.lower(): value for name, value in self.headers.items()}
            headers |= {"connection": "close", "accept-encoding": "identity"}
            with contextlib.closing(_connect(self.server.upstream)) as connection:
                connection.request(self.command, self.path, self.rfile.read(int(length)), headers)
                with connection.getresponse() as response:
                    self._answer(response)

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = _forward

    def _answer(self, response: http.client.HTTPResponse) -> None:
        url, start = urlsplit(self.path), b""
        headers = {name.lower(): value for name, value in response.getheaders() if name.lower() not in _OF_ONE_HOP}
        if response.status == HTTPStatus.OK and url.path == "/":
            start = response.read().replace(b"<head>", b"<head>" + _DEFAULTS + _KEEP_VIEW, 1)
            headers["content-length"] = str(len(start))
        elif response.status == HTTPStatus.OK and url.path == "/get-artifact":
            headers |= _AS_PAGE if parse_qs(url.query).get("path") == ["report.html"] else {}
        self.send_response_only(response.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(start)
        shutil.copyfileobj(response, self.wfile)

    def log_message(self, format: str, *args: object) -> None:
        """The terminal is for the link."""
