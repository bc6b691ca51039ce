from tests.support.kernel import kernel  # noqa: F401
from tests.support.shell import shell  # noqa: F401
