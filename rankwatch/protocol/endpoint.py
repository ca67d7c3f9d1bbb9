"""The server's default address and paths, and checks of a given address and token."""

from urllib.parse import quote, urlencode, urlsplit

DEFAULT_PORT = 8642
DEFAULT_SERVER = f"http://127.0.0.1:{DEFAULT_PORT}"
INGEST_PATH = "/api/v1/ingest"
IMPORT_PATH = "/api/v1/imports"


def check_server_url(text: str) -> str:
    """The server's base URL; `host:port` means http. Raises ValueError if it is none."""
    url = (text if "://" in text else f"http://{text}").rstrip("/")
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not url.isascii() or not url.isprintable() or set(url) & set(" ?#@"):
        raise ValueError(f"the server's address must look like {DEFAULT_SERVER}")
    return url


def check_token(token: str) -> str:
    if not (token.isascii() and token.isprintable()) or " " in token:
        raise ValueError("a token can hold only printable ASCII characters, and no spaces")
    return token


def job_page_url(server: str, job: str, attempt: int | None = None, team: str | None = None) -> str:
    """The job's page in the dashboard. Without an attempt, it follows the job's restarts."""
    query = urlencode({key: each for key, each in (("team", team), ("attempt", attempt)) if each})
    return f"{server}/jobs/{quote(job, safe='')}" + (query and f"?{query}")


def finding_page_url(server: str, job: str, attempt: int, finding_id: int, team: str | None) -> str:
    """A page that shows this finding, also after it has closed or the job has restarted."""
    return f"{job_page_url(server, job, attempt, team)}&finding={finding_id}"
