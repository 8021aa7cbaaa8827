"""Generated input for what keeps a service away from the origin and the cookie of Taskyard's pages."""

from itertools import pairwise
from urllib.parse import unquote, urljoin, urlsplit

from hypothesis import given
from hypothesis import strategies as st

from taskyard.server.services.address import _Visitor
from taskyard.server.services.forwarded import _RequestWatch
from tests.fuzzing import examples, joined

ADDRESS = "https://box:7477/services/ada/model/"
STARTS = ["", "/", "//", "\\\\", "https:", "https://", "HTTP://", "//box", "//BOX:7477/", "//other", ADDRESS]
PARTS = [*"/\\.?#@:;[ é", "..", "../", "/..", "%2e", "%2E%2e/", "%2f", "box", "other", "api", "services/ada/model"]
PARTS += ["\t", "%2\te%2\te/"]


@examples(400)
@given(start=st.sampled_from(STARTS), rest=joined(*PARTS))
def test_a_redirect_leads_to_another_host_or_stays_under_the_services_address(start, rest):
    scope = {
        "type": "http",
        "raw_path": b"/services/ada/model/a/b",
        "query_string": b"",
        "headers": [(b"host", b"box:7477")],
    }
    try:
        location = _Visitor(scope, None, None)._confined(start + rest)
    except ValueError:  # it is no address, and the header is dropped
        return
    followed = urlsplit(urljoin(ADDRESS + "a/b", location.replace("\\", "/")))
    if followed.hostname == "box":
        assert followed.geturl().startswith(ADDRESS)
        assert ".." not in map(unquote, followed.path.split("/"))


def passes(data, cuts):
    """Return whether a new watch allows all the pieces of the data. It must keep only a few bytes between them."""
    watch = _RequestWatch()
    for start, stop in pairwise(sorted({0, len(data), *(cut for cut in cuts if cut < len(data))})):
        if not watch.allows(data[start:stop]):
            return False
        assert len(watch._start or b"") < 30
    return True


CUTS = st.sets(st.integers(0, 80))


@examples(150)
@given(
    method=joined("GET", "M-SEARCH", "!", most=3).filter(bool), path=joined("a", "/", "?q=%20", "HTTP/1."), cuts=CUTS
)
def test_a_request_is_stopped_before_its_headers_however_it_is_cut(method, path, cuts):
    assert not passes(f"{method} /{path} HTTP/1.1".encode(), cuts)


@examples(250)
@given(text=joined("GET", "GET /", " ", "/", "long-word", " HTTP/1.", "HTTP/2", "\r\n", "\0", "\x81"), cuts=CUTS)
def test_whether_bytes_pass_does_not_depend_on_how_they_are_cut(text, cuts):
    data = text.encode("latin-1")
    assert passes(data, cuts) == passes(data, [])
    assert passes(data, cuts) or b" HTTP/1." in data
