import pytest


@pytest.fixture(params=["", "?through=fastapi"], ids=["fast path", "fastapi"])
def route(request):
    """A model's predict path by either way in: a query string leaves the fast path."""
    return lambda name="braking": f"/v1/models/{name}:predict{request.param}"
