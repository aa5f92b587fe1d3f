from tests.client.conftest import _client, pytest_pyfunc_call  # noqa: F401
