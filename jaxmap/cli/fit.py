"""``jaxmap fit``: the flags turned into calls of the library."""

import warnings
from argparse import Namespace
from pathlib import Path

import jaxmap as jm
from jaxmap.cli import display
from jaxmap.cli.columns import Values, combined
from jaxmap.cli.model_file import load_model
from jaxmap.cli.outputs import Outputs
from jaxmap.errors import ModelError
from jaxmap.files.read import read_data
from jaxmap.fitting import tables

_OF_FIT = ("coordinates", "prior", "marginalize", "init", "starts", "seed", "tol")
_OF_GROUPS = ("by", "columns", "rows", "order", "window", "step", "latest", "missing")
_OF_RUN = ("max_compiles", "cluster")
_OF_READING = ("decimal", "dayfirst", "encoding")
_OF_NUTS = ("draws", "chains", "max_fits", "seed")


def run(args: Namespace) -> None:
    outputs = Outputs(args)
    fits = _fit(args, outputs.folder)
    counts, is_batch = fits.counts(), bool(args.by or args.window)
    if not is_batch and jm.Status.INVALID in counts:
        raise ModelError(fits.message[0])
    if set(counts) == {jm.Status.INVALID}:
        raise ModelError(f"Every data set is invalid. The first: {fits.message[0]}")
    has_checks = args.cross_check or args.audit
    is_too_large = outputs.folder and len(fits) > display.MOST_ROWS
    result = fits if is_batch else fits[0]
    if outputs.table and has_checks:
        outputs.write(combined(result, None, None))  # kept if a check fails or is interrupted
    audit = jm.audit(result) if args.audit else None
    check = jm.cross_check(result, **_given(args, _OF_NUTS)) if args.cross_check else None

    # Files come first, since a reader such as `head` may close the pipe.
    if outputs.table or (outputs.folder and has_checks):
        outputs.write(combined(result, check, audit))
    if outputs.picture:
        outputs.draw(check.plot() if check else jm.plot(result))
    if is_too_large and not has_checks:
        print(tables.summary(counts))
    else:
        print(display.describe(result, check, audit))
        _warn_of_unread(args.set or {}, fits)
    if outputs.folder:
        print(f"\nThe fits and their messages are stored: jaxmap.load({str(outputs.folder)!r})")


def _given(args: Namespace, names: tuple[str, ...]) -> Values:
    """Flags that are absent are left out, so that the library's defaults apply."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _fit(args: Namespace, folder: Path | None) -> jm.Fits:
    model, options = load_model(args.model), _given(args, _OF_FIT)
    if isinstance(args.init, Path):
        options["init"] = jm.load(args.init)
    options |= _given(args, _OF_READING)
    # A JSON file is one data set, where the library would take its first axis to be the batch.
    is_json = args.data.suffix.lower() == ".json"
    data = (
        read_data(args.data, order=args.order, **_given(args, _OF_READING))
        if is_json
        else args.data
    )
    many = _given(args, _OF_GROUPS + _OF_RUN)
    inputs = {"shared": args.set, "per_group": args.per_group}
    if isinstance(data, dict):
        settings = args.set or {}  # these replace a JSON file's entries
        if not (many or folder or args.per_group):
            return jm.fit(model, data | settings, **options).batch
        data = [{name: value for name, value in data.items() if name not in settings}]
    fits = jm.fit_many(model, data, out=folder, **inputs, **many, **options)
    if folder and (args.cross_check or args.audit) and not any(p.bound for p in fits.parts):
        fits.attach(model, data, **inputs)  # streamed fits keep no data
    return fits


def _warn_of_unread(settings: Values, fits: jm.Fits) -> None:
    """A model with a default for a setting would otherwise hide a misspelling of it."""
    batches = [part.bound.stack.batch for part in fits.parts if part.bound]
    for name in settings if batches else ():
        if not any(name in batch.static or name in batch.shared for batch in batches):
            warnings.warn(f"--set {name} had no effect: the model does not read it.", stacklevel=1)
