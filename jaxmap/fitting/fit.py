"""The public functions that find modes."""

import warnings
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import jax
import numpy as np

from jaxmap.data.batch import Collection
from jaxmap.data.collect import collect_many, collect_one
from jaxmap.data.fingerprint import fingerprint
from jaxmap.data.grouping import Grouping
from jaxmap.data.segments import Segments, is_large_parquet
from jaxmap.errors import FitWarning, ModelError
from jaxmap.files.options import TextFormat
from jaxmap.fitting import tables
from jaxmap.fitting.attaching import bind
from jaxmap.fitting.campaign import Campaign
from jaxmap.fitting.compiled import Outliner
from jaxmap.fitting.inits import Inits
from jaxmap.fitting.options import Options
from jaxmap.fitting.progress import progress
from jaxmap.fitting.results import Fit, Fits, Origin
from jaxmap.fitting.run import fit_units, plan_units
from jaxmap.fitting.status import Status
from jaxmap.fitting.store import Store, StoredFits
from jaxmap.fitting.tied_modes import Labeller
from jaxmap.model.model import Model

_ONE_VALUE_EACH = (
    " The first axis of each array was taken as the batch, which left each fit a single value of "
    "it. For one data set use jm.fit; for many, give arrays of shape (fits, rows)."
)


def fit(
    model: Model,
    data: Any = None,
    *,
    coordinates: Any = "declared",
    prior: bool = True,
    marginalize: Any = (),
    init: Any = None,
    starts: int | str = "auto",
    seed: int = 0,
    tol: float = 1e-3,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    encoding: str | None = None,
) -> Fit:
    """Find the mode of the posterior, and certify it or say why there is none.

    Args:
        data: a dict, a data frame or the path of a file. Arrays and floats are traced; integers,
            booleans, strings and ``None`` are static, and may set shapes.
        coordinates: whose density to maximise: ``"declared"``, ``"unconstrained"``, a dict from
            parameter to a name, a Transform or a function, or one function of all the parameters.
            jaxmap adds the Jacobian, and the mode is always given as the declared parameters.
        prior: ``False`` gives maximum likelihood, which has no Jacobian in any coordinate.
        marginalize: parameters to integrate out by the Laplace approximation, or to sum out if
            discrete. ``mode`` then holds their conditional modes.
        init: a dict of declared values, or an earlier result. It adds a start.
        starts: how many starts to make.
        tol: the distance from the mode that is acceptable, in posterior standard deviations.
        decimal: the decimal mark, ``"."`` or ``","``, of numbers that are written as text.
        dayfirst: whether ``01/02/2026`` in an ``order`` column is 1 February.
        encoding: that of a text file, such as ``"shift_jis"``.

    Raises:
        ModelError: for a mistake in the call or the model, and for invalid data.
    """
    options, outliner = (
        Options(coordinates, prior, starts, seed, tol, marginalize=marginalize),
        Outliner(model),
    )
    text_format = TextFormat(decimal, dayfirst, encoding)
    with jax.enable_x64():
        collection = collect_one(data, outliner, text_format=text_format)
        origin = _describe_call(collection, options, None, text_format)
        result = Fit(_run(outliner, collection, origin, init))
    if result.status == Status.INVALID:
        raise ModelError(result.message)
    if not result.ok:
        warnings.warn(f"The fit is {result.status}: {result.message}", FitWarning, stacklevel=2)
    return result


def fit_many(
    model: Model,
    data: Any,
    *,
    shared: Any = None,
    by: Any = None,
    per_group: Any = None,
    columns: Any = None,
    rows: Any = None,
    order: str | None = None,
    window: int | None = None,
    step: int = 1,
    latest: int | None = None,
    missing: str = "invalid",
    coordinates: Any = "declared",
    prior: bool = True,
    marginalize: Any = (),
    init: Any = None,
    starts: int | str = "auto",
    seed: int = 0,
    tol: float = 1e-3,
    max_compiles: int = Options.max_compiles,
    out: Any = None,
    cluster: str | None = None,
    decimal: str | None = None,
    dayfirst: bool | None = None,
    encoding: str | None = None,
) -> Fits:
    """Fit one model to many data sets. A bad data set gets its own status and harms no other.

    Args:
        data: a dict of arrays with a leading batch axis, a list of dicts, a data frame, or the
            path of a file.
        shared: a dict of data given to every fit.
        by: the column or columns that split a frame into groups.
        per_group: a frame or file joined on ``by``, whose columns arrive as scalars.
        columns: matrices to stack from columns, as ``{"X": ["mkt", "smb"]}``.
        rows: the entries with one item per row, where that cannot be inferred.
        order: the column that sorts each group's rows.
        window, step, latest: fit runs of ``window`` rows, every ``step`` rows counting back from
            each group's last, and only the last ``latest`` of them.
        missing: ``"drop"`` removes rows with a missing value in a column that the model reads.
        init: as in ``fit``; an earlier ``Fits`` is matched by key.
        max_compiles: how many different shapes of data set may be compiled.
        out: a folder to store the results in as they finish. The same call resumes a run that was
            stopped, and ``load`` reads them.
        cluster: the address of a Ray cluster to fit on.

    The other options are those of ``fit``.
    """
    options, outliner = (
        Options(coordinates, prior, starts, seed, tol, max_compiles, marginalize),
        Outliner(model),
    )
    grouping = Grouping(by, columns, rows, order, window, step, latest, missing)
    text_format = TextFormat(decimal, dayfirst, encoding)
    store = None if out is None else Store(out)
    with jax.enable_x64():
        if store and is_large_parquet(data, grouping):
            segments = Segments(data, shared, per_group, grouping, outliner, text_format)
            digest = cache(segments.fingerprint)
            origin = Origin(options, grouping, fingerprint=digest, text_format=text_format)
            Campaign(outliner, origin, init, store, cluster).run(segments, None)
            fits: Fits = StoredFits(store, origin)
        else:
            collection = collect_many(
                data, shared, per_group, grouping, outliner, text_format=text_format
            )
            origin = _describe_call(collection, options, grouping, text_format)
            fits = _run(outliner, collection, origin, init, store, cluster)
    counts = fits.counts()
    if spoiled := len(fits) - counts.get(Status.CONVERGED, 0) - counts.get(Status.BOUNDARY, 0):
        warnings.warn(
            f"{spoiled:,} not ok among {tables.summary(counts)}. See fits.status and fits.message."
            + (_ONE_VALUE_EACH if spoiled == len(fits) and _lacks_batch_axis(data) else ""),
            FitWarning,
            stacklevel=2,
        )
    return fits


def _lacks_batch_axis(data: Any) -> bool:
    return isinstance(data, Mapping) and all(
        getattr(value, "ndim", 2) < 2 for value in data.values()
    )


def _describe_call(
    collection: Collection, options: Options, grouping: Grouping | None, text_format: TextFormat
) -> Origin:
    digest = cache(partial(fingerprint, collection))
    return Origin(options, grouping, collection.backend, collection.levels, digest, text_format)


def _run(
    outliner: Outliner,
    collection: Collection,
    origin: Origin,
    init: Any,
    store: Store | None = None,
    cluster: str | None = None,
) -> Fits:
    model, count = outliner.model, len(collection)
    if store is None and cluster is None:
        inits = Inits(init, collection, is_batch=origin.grouping is not None)
        units, unfitted = plan_units(outliner, collection, origin.options, inits)
        with progress(count, "Fitting") as advance:
            parts = fit_units(model, origin.options, units, advance)
        parts = Labeller(origin.options).relabel(
            parts, lambda part: inits.given(part.entries, part.rows.position)
        )
        return Fits(parts + unfitted, collection.keys(), origin, np.arange(count))
    parts = Campaign(outliner, origin, init, store, cluster).run([collection], count)
    if store:
        return StoredFits(store, origin, partial(bind, model=model, collection=collection))
    fits = Fits(parts, collection.keys(), origin, np.arange(count))
    bind(fits, model, collection)
    return fits
