import httpx
from prefect import get_client

from rlscale.components.runtime.services import prefect_api
from rlscale.tasks.prefect_client import connected


def test_the_prefect_server_of_a_run_answers_only_with_a_password_that_others_cannot_read(home):
    with prefect_api() as wait_for_address:
        address = wait_for_address()
        assert httpx.post(f"{address}/deployments/filter", trust_env=False).status_code == 401
        with connected(address), get_client(sync_client=True) as client:
            assert client.read_variable_by_name("absent") is None
    assert (home / "prefect/password").stat().st_mode & 0o777 == 0o600
