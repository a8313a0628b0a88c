"""Redaction of URL secrets in free text: error messages, and other libraries' log records."""

import logging
import re
import traceback
from functools import cache
from typing import Any
from urllib.parse import quote, unquote

#: Log records are searched for the secrets of this many of the most recently requested URLs.
MAX_REGISTERED_URLS = 256
#: Replacing a shorter value, such as the 1 of "versionId=1", would corrupt unrelated text.
MIN_SECRET_LENGTH = 4
PLACEHOLDER = "***"

_QUERY = re.compile(r"(?i)(https?://[^\s?]*|://[^\n?]*(?=\?[^\s/=?]+=))\?\S*?(?=[:,.)'\"]*(?:\s|$))")
_USERINFO = re.compile(r"(?i)(?:(?<=http://)|(?<=https://)|(?<=://)(?=[^\s/@]*:))[^\s/]*@")

#: The raw, decoded and encoded forms of each URL's secrets, by userinfo and query. The most recent is last.
_secrets: dict[tuple[str, str], list[str]] = {}
#: The printable forms of the URLs that the patterns cannot delimit, such as those with a space in the password.
_irregular_urls: dict[str, str] = {}


def register_url(text: str, printable: str) -> None:
    """Make `redact_urls` remove the secrets of the URL `text`, whatever characters they contain."""
    if _redact_by_pattern(text).rstrip("/") != printable:
        _irregular_urls[text] = printable


def redact_urls(text: str) -> str:
    """Remove the query and the password of each URL in `text`."""
    if "?" not in text and "@" not in text:
        return text
    for url in sorted(_irregular_urls.copy(), key=len, reverse=True):
        text = text.replace(url, _irregular_urls[url])
    return _redact_by_pattern(text)


def _redact_by_pattern(text: str) -> str:
    return _QUERY.sub(r"\1", _USERINFO.sub("", text))


def hide_secrets_in_logs(userinfo: str, query: str) -> None:
    """Replace these parts of a URL in all later log records. Call it before passing the URL to another library.

    botocore and s3fs log a request's parameters one by one, where no pattern for a URL finds them.
    """
    password = userinfo.partition(":")[2]
    query_values = [field.partition("=")[2] for field in query.split("&")]
    variants: set[str] = set()
    for value in (password, query, *query_values):
        variants.update((value, unquote(value), quote(value, safe="")))
    long_variants = [variant for variant in variants if len(variant) >= MIN_SECRET_LENGTH]
    _secrets.pop((userinfo, query), None)
    _secrets[userinfo, query] = sorted(long_variants, key=len, reverse=True)
    for key in list(_secrets)[:-MAX_REGISTERED_URLS]:
        _secrets.pop(key, None)
    _install_log_record_factory()


def _replace_secrets(text: str) -> str:
    for variants in list(_secrets.values()):
        for variant in variants:
            text = text.replace(variant, PLACEHOLDER)
    return text


@cache
def _install_log_record_factory() -> None:
    """Redact all future log records.

    A filter is insufficient: a logger's filter skips its children's records, and handlers can be added at any time.
    """
    previous_factory = logging.getLogRecordFactory()

    def create_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = previous_factory(*arguments, **keywords)
        try:
            message = record.getMessage()
        except Exception:
            # An argument's __str__ can raise anything, and a logging call must not. The handler reports the error.
            return record
        if isinstance(record.exc_info, tuple):
            message += "\n" + "".join(traceback.format_exception(*record.exc_info))
        redacted_message = _replace_secrets(message)
        if redacted_message != message:
            record.msg = redacted_message
            record.args = ()
            record.exc_info = None
        return record

    logging.setLogRecordFactory(create_record)
