"""dmql, a declarative data mining query language."""

from typing import Any

from dmql.errors import Error
from dmql.version import VERSION

# Lazy, so that `dmql --version` and the prompt do not wait for the engine.
lazy from dmql.connection import Connection, connect, query
lazy from dmql.result import Result

__version__ = VERSION
__all__ = ["Connection", "Error", "Result", "connect", "query"]


def load_ipython_extension(ipython: Any) -> None:
    """Register the `%dmql` and `%%dmql` magics. IPython calls this for `%load_ext dmql`."""
    from dmql.cli.notebook import DmqlMagics  # IPython is optional, so no module-level name may need it.

    ipython.register_magics(DmqlMagics)
