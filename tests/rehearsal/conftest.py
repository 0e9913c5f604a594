from tests.workspace.conftest import office  # noqa: F401
