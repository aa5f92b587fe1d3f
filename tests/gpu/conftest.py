from tests.client.fixtures import _client  # noqa: F401
