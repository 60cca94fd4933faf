from tests.utils.conftest import run_in_process  # noqa: F401
