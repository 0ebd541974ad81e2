from tests_compile.conftest import fresh_dynamo  # noqa: F401 (the pages and examples compile)
