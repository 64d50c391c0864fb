"""The errors and the warning that jaxmap raises."""

from importlib import import_module
from typing import Any


class ModelError(ValueError):
    """A mistake in the call, the model or the data. The message names the cause."""


class FitWarning(UserWarning):
    """Some fits of a call are not ``ok``. Their ``status`` and ``message`` say why."""


class NeedsValues(ModelError):
    """The model uses a traced array where Python or NumPy needs its values."""


class MissingData(ModelError):
    """The model needs an entry that the data lacks."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


def optional(package: str, purpose: str) -> Any:
    """Import a package that comes with the extra of the same name."""
    try:
        return import_module(package)
    except ImportError as error:
        raise ModelError(
            f"{purpose} needs {package}, which is optional. Install it, or jaxmap with the extra "
            f"[{package}]."
        ) from error
