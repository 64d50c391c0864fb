"""The model that a user's Python file defines."""

import sys
import traceback
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any

import jax

from jaxmap.errors import ModelError
from jaxmap.model.model import Model

_MODULE_NAME = "jaxmap_model"


def load_model(path: Path) -> Model:
    if not path.is_file():
        cause = "it is a directory" if path.is_dir() else "the file does not exist"
        raise ModelError(f"Cannot read the model {path}: {cause}.")
    if path.suffix.lower() != ".py":
        raise ModelError(f"{path} is not a .py file. The order is: jaxmap fit MODEL.py DATA.")
    # Last on the path, so that the file may import its neighbours but they shadow no package.
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        with jax.enable_x64():  # or the file's own constants would be rounded to float32
            names = _execute_file(path)
    except (Exception, SystemExit) as error:
        raise ModelError(_describe(error, path)) from error
    if isinstance(model := names.get("model"), Model):
        return model
    found = f"`model` is a {type(model).__name__}" if "model" in names else "there is no `model`"
    raise ModelError(
        f"In {path} {found}. End it with model = jm.Model(log_joint, params), or for a NumPyro "
        "function with model = jm.Model.from_numpyro(function)."
    )


def _execute_file(path: Path) -> dict[str, Any]:
    """Run the file as a module, and return its globals."""
    loader = SourceFileLoader(_MODULE_NAME, str(path))
    spec = spec_from_loader(_MODULE_NAME, loader)
    assert spec
    sys.modules[_MODULE_NAME] = module = module_from_spec(spec)  # dataclasses look it up
    try:
        # Cached bytecode would hide an edit made within a second that keeps the file's size.
        exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    finally:
        # What no module owns is pickled by value, so a cluster's workers need not have the file.
        del sys.modules[_MODULE_NAME]
    return vars(module)


def _describe(error: BaseException, path: Path) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    cause = str(error)
    if isinstance(error, SyntaxError) and error.filename == str(path):
        lines, cause = [error.lineno], error.msg
    place = f", line {lines[-1]}" if lines else ""
    kind = "" if isinstance(error, ModelError) else f"{type(error).__name__}: "
    return f"{path}{place}: {kind}{cause}"
