"""Detection of credentials in text that tipray would store or log."""

import re
from urllib.parse import parse_qsl, unquote

from tipray.core.errors import TiprayError

SECRET_NAME_PATTERN = re.compile(
    r"(?i)secret|passw|credential(?!_kind)|token(?!izer)|(?<![a-z])sig|key(?![a-z])"
    r"|connection_?string"
)
_PASSWORD_PATTERN = re.compile(r"[^/?@:]*:(?!\d+(/|$))[^?]*@")  # a colon that starts no port


def check_no_secret(text: str) -> None:
    """Raise `TiprayError`, without quoting `text`, if it is a URI that contains credentials."""
    scheme, is_uri, remainder = text.partition("://")
    query = remainder.partition("?")[2]
    # Elsewhere the part before an @ is an account or container, as in gs://anonymous@bucket.
    has_user = scheme.endswith(("s3", "http", "https")) and re.match(r"[^/]*@", remainder)
    has_user = has_user or (scheme.endswith("s3") and re.match(r"[^/]*:", remainder))
    has_secret_option = "@" in unquote(query) or any(
        SECRET_NAME_PATTERN.search(name) for name, _ in parse_qsl(query)
    )
    if is_uri and (has_user or has_secret_option or _PASSWORD_PATTERN.match(remainder)):
        raise TiprayError(
            "a URI must not contain a password or key, because runs record their paths: "
            "put the credentials in the environment"
        )
