import pytest


@pytest.fixture(params=["", "?through=fastapi"], ids=["fast lane", "fastapi"])
def route(request):
    """A model's predict path by either way in: a query string leaves the fast lane."""
    return lambda name="braking": f"/v1/models/{name}:predict{request.param}"
