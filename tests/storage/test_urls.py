import copy
import json
import pickle

import pytest

from wsinorm import WsinormError
from wsinorm.io import storage
from wsinorm.io.urls import Url


@pytest.mark.parametrize(
    ("text", "printable", "userinfo", "query"),
    [
        ("https://host/a.svs", "https://host/a.svs", "", ""),
        ("https://host/a b.svs?sig=x y/", "https://host/a b.svs", "", "sig=x y/"),
        ("HTTP://host:80/a.zarr/?token", "HTTP://host:80/a.zarr", "", "token"),
        ("https://host:443/a@2x/b.svs?to=a@b", "https://host:443/a@2x/b.svs", "", "to=a@b"),
        ("https://token@host/a.svs", "https://host/a.svs", "token", ""),
        ("https://me:p@ss w:rd@host/a@2x.svs", "https://host/a@2x.svs", "me:p@ss w:rd", ""),
        ("https://me:a/b?c#d@[::1]:80/a.svs?x=1", "https://[::1]:80/a.svs", "me:a/b?c#d", "x=1"),
        ("https://me@lab.org:pass@host/a.svs", "https://host/a.svs", "me@lab.org:pass", ""),
        ("s3://bucket/a.svs?versionId=3", "s3://bucket/a.svs", "", "versionId=3"),
        ("s3://bucket/tumor? #1.svs", "s3://bucket/tumor? #1.svs", "", ""),
        ("abfs://container@account.test/a.svs", "abfs://container@account.test/a.svs", "", ""),
        ("tcp://me:pass@host:8786", "tcp://host:8786", "me:pass", ""),
    ],
)
def test_printable_form_omits_query_and_password(text, printable, userinfo, query):
    url = storage.normalize_path(text)
    assert (str(url), url.userinfo, url.query) == (printable, userinfo, query)
    assert url.has_secret == bool(userinfo or query)
    assert [f"{url}", repr(url), json.dumps(url)] == [printable, repr(printable), json.dumps(printable)]


@pytest.mark.parametrize("text", ["https://me:SECRET@SECRET/SECRET@host/a.svs", "https://me:SECRET@host:port/a.svs"])
def test_ambiguous_password_is_refused_without_printing_it(text):
    with pytest.raises(WsinormError, match="%40") as raised:
        Url(text)
    assert "SECRET" not in str(raised.value)


def test_secrets_take_part_in_equality_and_survive_copies():
    url = Url("https://me:pass@host/a.svs?v=1")
    others = [Url("https://me:pass@host/a.svs?v=2"), Url("https://host/a.svs?v=1"), "https://host/a.svs"]
    assert len({url, *others}) == 4
    assert all(url != other for other in others)
    for duplicate in (pickle.loads(pickle.dumps(url)), copy.deepcopy(url), storage.normalize_path(url)):
        assert duplicate.reveal_secrets() == "https://me:pass@host/a.svs?v=1"
    assert Url("s3://bucket/a.svs") in {"s3://bucket/a.svs"}


def test_join_keeps_secrets():
    child = storage.join_path("https://me:pass@host/a.zarr?sig=1", "0/a#b")
    assert child.reveal_secrets() == "https://me:pass@host/a.zarr/0/a%23b?sig=1"
    assert storage.join_path("/data/a.zarr", "0/a#b") == "/data/a.zarr/0/a#b"


def test_file_info_of_a_bucket_prefix(s3):
    s3.pipe({"lab/listing/a": b"abc", "lab/listing/0/b": b"", "lab/listing-2/c": b"x"})
    listing = storage.list_file_info("s3://lab/listing")
    assert sorted(listing) == ["0/b", "a"]
    # The ETag is the MD5 digest of "abc".
    assert listing["a"][:3] == (3, True, '"900150983cd24fb0d6963f7d28e17f72"')
    assert storage.get_file_info("s3://lab/listing/a") == listing["a"]
    assert not storage.get_file_info("s3://lab/listing").is_file
