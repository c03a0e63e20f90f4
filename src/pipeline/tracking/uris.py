"""Tracking URIs: which ones MLflow can use, and how they are shown."""

import os
import re
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from pipeline.errors import UsageError
from pipeline.privacy import without_passwords

_DATABASE_SERVERS = ("postgresql", "mysql", "mssql")
_SQLITE = re.compile(r"sqlite(?:\+pysqlite)?:///(.*)", re.IGNORECASE | re.DOTALL)
# Any other "?" is part of the path.
_SQLITE_OPTIONS = re.compile(r"\?\w+=[^/?]*$")


def absolute_uri(uri: str | None, cwd: Path) -> str:
    """The URI to log to, which means the same from any folder."""
    uri = (uri or os.environ.get("MLFLOW_TRACKING_URI") or "").strip()
    if not uri:
        return sqlite_uri(cwd.absolute() / "outputs" / "mlflow.db")
    if path := sqlite_path(uri):
        path = Path(os.path.normpath(cwd.absolute() / os.path.expanduser(path)))  # noqa: PTH111 (Path's can raise)
        return sqlite_uri(path) + _sqlite_options(uri)
    scheme, separator, rest = uri.partition("://")
    uri = scheme.lower() + separator + rest if separator else uri
    if (is_http(uri) and _has_host(uri)) or is_database_server(uri) or scheme == "databricks":
        return uri
    files = scheme.lower().startswith("file") or ":" not in uri
    problem = "names a folder or file, and MLflow no longer keeps runs in files" if files else "is not one for MLflow"
    raise UsageError(
        f"the tracking URI '{without_passwords(uri, uri)}' {problem}; use sqlite:///PATH.db or http://HOST:PORT."
    )


def sqlite_path(uri: str) -> Path | None:
    """The database's file; None for any other kind of URI."""
    found = _SQLITE.fullmatch(uri.removesuffix(_sqlite_options(uri)))
    if not found or found[1] in ("", ":memory:"):
        return None
    return Path(unquote(found[1], errors="surrogateescape"))


def sqlite_uri(path: Path) -> str:
    """Escapes only what a URL parser would misread, so that the URI stays legible."""
    return "sqlite:///" + re.sub(r"[%?\n\r\t]|\s$", lambda match: quote(match[0]), str(path))


def local_path(artifact_uri: str) -> Path | None:
    """None unless the artifacts are files of this machine."""
    if artifact_uri.startswith("file:"):
        return Path(unquote(urlsplit(artifact_uri).path, errors="surrogateescape"))
    return Path(artifact_uri) if artifact_uri.startswith("/") else None


def _sqlite_options(uri: str) -> str:
    found = _SQLITE_OPTIONS.search(uri)
    return found[0] if found else ""


def is_http(uri: str) -> bool:
    return uri.startswith(("http://", "https://"))


def is_database_server(uri: str) -> bool:
    return "://" in uri and re.split(r"[+:]", uri)[0] in _DATABASE_SERVERS


def _has_host(uri: str) -> bool:
    try:
        parts = urlsplit(uri)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def shown(uri: str) -> str:
    return str(sqlite_path(uri) or without_passwords(uri, uri))
