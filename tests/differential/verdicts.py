"""What is wrong, if anything, with the bytes that stickylb sent on for one message."""

from tests.differential import strict

_SECOND_LINE = b"GET /second HTTP/1.1"


def uncleanness(outcome):
    try:
        return _towards_the_backend(outcome) or _towards_the_client(outcome)
    except strict.Unclean as fault:
        return str(fault)


def _towards_the_backend(outcome):
    for data in outcome.to_backend:
        requests, unfinished = strict.requests(data)
        # A request may be cut off when its body proves bad, but nothing may trail a whole one.
        if requests and unfinished:
            return f"the backend got {unfinished!r} behind a request"
        for index, request in enumerate(requests):
            if b"x-trailer" in request.names:
                return "a trailer became a header of a request"
            if request.start == _SECOND_LINE:
                if request.body:
                    return "the second request gained a body"
            elif index or b"/smuggled" in request.start:
                return f"the backend got the extra request {request.start!r}"
    return None


def _towards_the_client(outcome):
    message = outcome.message
    responses, rest = strict.responses(outcome.to_client, message.to_head)
    if responses and rest and not message.tunnel:
        return f"the client got {rest!r} behind a response"
    if len(responses) > 2 or any(response.body == b"smuggled" for response in responses):
        return "the client got an extra response"
    if any(b"x-trailer" in response.names for response in responses):
        return "a trailer became a header of a response"
    return None


def acceptance(outcome):
    """How an ambiguous message fell short of being refused."""
    message, response = outcome.message, outcome.response
    if message.kind == "request":
        if outcome.requests:
            return "the backend got a whole request"
        if response is None or response.status < 400:
            return "the client got no refusal"
    elif response is not None and response.status != 502 and response.body is not None:
        return "the client got a response that looks whole"
    return None
