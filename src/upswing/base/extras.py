"""Optional dependencies, imported only when a feature needs them."""

from importlib import import_module
from types import ModuleType

from upswing.base.errors import MissingExtraError


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say which extra installs it. `purpose` is the subject of that sentence."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        if (error.name or "").partition(".")[0] != package:
            raise
        raise MissingExtraError(
            f'{purpose} needs {package}, which is not installed. Run: pip install "upswing[{extra}]"'
        ) from None
