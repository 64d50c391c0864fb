"""The speed benchmark's results as Markdown and as a chart."""

from pathlib import Path

import numpy as np

from bench.measure import geometric_mean
from bench.tuning import Trial
from bench.workloads import WORKLOADS

DOCS = Path(__file__).parents[1] / "docs"


def _figure(value):
    """Three significant digits, which is all that a timing holds."""
    return f"{float(f'{value:.3g}'):,g}" if value < 1000 else f"{float(f'{value:.3g}'):,.0f}"


def _share(value):
    return f"{100 * value:.2f}".rstrip("0").rstrip(".") + "%"


def _qualifies(result):
    return Trial(**result["peer"]).qualifies


def _lead(result, over="peer"):
    return result["rate"] / result[over]["rate"]


def _setting(trial):
    layout = "`lax.map`" if trial["width"] == 1 else f"chunks of {trial['width']:,}"
    return f"{trial['peer']}, {layout}, tol {trial['tol']:.0e}"


def _rate(entry):
    return f"{_figure(entry['rate'])} ({_share(entry['accuracy'])})"


_RATES = {
    "jaxmap": _rate,
    "Best peer": lambda r: _rate(r["peer"]),
    "Lead": lambda r: f"**{_lead(r):.1f}x**" if _qualifies(r) else "no peer qualifies",
    "`vmap(jaxopt.LBFGS)`": lambda r: _rate(r["plain"]),
    "Lead over it": lambda r: f"{_figure(_lead(r, 'plain'))}x",
}
_WITH_COPY = {
    "Lead if the peer's copy is timed": lambda r: f"{_lead(r) + r['rate'] / r['copy_rate']:.1f}x"
}
_DETAILS = {
    "Fits": lambda r: f"{r['count']:,}",
    "jaxmap's first call": lambda r: f"{r['first']:.1f} s",
    "`vmap(jaxopt.LBFGS)`'s compile": lambda r: f"{r['plain']['compile']:.1f} s",
    "jaxmap's gradients per fit": lambda r: f"{r['evals']:.1f}",
    "Bare gradients/s": lambda r: _figure(r["gradient_rate"]),
    "Best peer": lambda r: _setting(r["peer"]),
}


def _title(name):
    return WORKLOADS[name].title + ("" if WORKLOADS[name].is_main else " †")


def _table(columns, results):
    rows = [["Workload (parameters, rows)", *columns], ["---"] * (len(columns) + 1)]
    rows += [[_title(n), *(cell(r) for cell in columns.values())] for n, r in results.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _notes(results):
    for is_main, kind in (True, "The main workloads"), (False, "Those of other kinds (†)"):
        chosen = [r for name, r in results.items() if WORKLOADS[name].is_main == is_main]
        if leads := [_lead(result) for result in chosen if _qualifies(result)]:
            yield (
                f"{kind}: the geometric mean of the lead is "
                f"**{geometric_mean(leads):.1f}x** over {len(leads)}, "
                f"and the least {min(leads):.1f}x."
            )
    for name, result in results.items():
        if not _qualifies(result):
            yield (
                f"{_title(name)}: no peer reaches 99%, so the most accurate is shown and the "
                "workload is left out of the mean."
            )
        if result["with_mode"] < result["judged"]:
            yield (
                f"{_title(name)}: accuracy counts the {result['with_mode']:,} of "
                f"{result['judged']:,} judged data sets at which any method found a mode."
            )


def progress(name, result):
    peers = (f"\n    {_setting(trial)}: {_rate(trial)}" for trial in result["trials"])
    return f"{name}: {_rate(result)} fits/s, {_RATES['Lead'](result).strip('*')}{''.join(peers)}"


def text(results):
    is_remote = all(result.get("copy_rate") for result in results.values())
    machines = " and ".join(sorted({result["machine"] for result in results.values()}))
    return "\n\n".join(
        [
            f"Fits per second, with the share that is accurate. {machines}.",
            _table(_RATES | (_WITH_COPY if is_remote else {}), results),
            "\n".join(f"- {note}" for note in _notes(results)),
            _table(_DETAILS, results),
        ]
    )


def chart(results):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.3 + 0.55 * len(results)), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(results))
    series = [
        ("jaxmap", "#1f5fa8", list(results.values())),
        ("best tuned peer", "#e69f00", [result["peer"] for result in results.values()]),
        ("vmap(jaxopt.LBFGS)", "#b5b5b5", [result["plain"] for result in results.values()]),
    ]
    for number, (label, colour, entries) in enumerate(series):
        rates = [entry["rate"] for entry in entries]
        bars = axes.barh(places + 0.27 * (number - 1), rates, 0.25, color=colour, label=label)
        labels = [_rate(e) if e["accuracy"] < 0.99 else _figure(e["rate"]) for e in entries]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
    rates = [entry["rate"] for *_, entries in series for entry in entries]
    axes.set_xscale("log")
    axes.set_xlim(10 ** np.floor(np.log10(min(rates) / 1.5)), 3 * max(rates))
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.set_yticks(places, [WORKLOADS[name].title for name in results])
    axes.xaxis.set_major_formatter(lambda value, _: _figure(value))
    device = next(iter(results.values()))["machine"].partition(";")[0]
    axes.set_xlabel(f"Fits per second ({device})\n% accurate is shown where under 99%")
    axes.set_ylabel("Workload (parameters, rows)")
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def write(results, device):
    page, marker = DOCS / "benchmarks.md", "speed" if device == "cpu" else "speed-gpu"
    opening, closing = f"<!-- {marker} -->", f"<!-- /{marker} -->"
    before, rest = page.read_text(encoding="utf-8").split(opening)
    after = rest.split(closing)[1]
    page.write_text(f"{before}{opening}\n{text(results)}\n{closing}{after}", encoding="utf-8")
    chart(results).savefig(DOCS / f"{marker}.png", dpi=150)
