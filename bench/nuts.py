"""The smallest bulk ESS per second of jm.cross_check beside default NUTS, warm-up included."""

from importlib.util import find_spec

import jax
import numpy as np

import jaxmap as jm
from bench.density import take
from bench.measure import beside_target, compiled, fresh, geometric_mean, machine, parser_of, timed
from bench.peers import mapped
from bench.samplers import CHAINS, DRAWS, Posterior, blackjax_nuts, chain, numpyro_nuts
from bench.workloads import WORKLOADS
from jaxmap.posterior.diagnostics import summarise
from tests.posteriors import MODELS, reference

_WIDTHS = 1, 32  # chains that advance together


def _ours(fit, model, data, count):
    """The fit is timed too, since it stands in for most of a warm-up."""

    def check():
        return jm.cross_check(fit(model, data), draws=DRAWS, chains=CHAINS)

    first = timed(check)[0]
    seconds, found = timed(check)  # the same seed again, so it meets nothing new to compile
    ess = np.hstack([np.reshape(value, (count, -1)) for value in found.ess.values()])
    return np.nanmin(ess, 1).sum() / seconds, first - seconds, found


def _theirs(sample, *args):
    """``sample`` gives draws by chain, with the chains of one data set side by side."""
    compiling, run = timed(compiled, sample, *args)
    seconds, draws = timed(run, *args)
    ess = summarise(np.reshape(draws, (-1, CHAINS, *draws.shape[1:]))).ess
    return np.nanmin(ess, 1).sum() / seconds, compiling


def _compare(name):
    model, data = MODELS[name], reference(name)[0]
    ours, compiling, found = _ours(jm.fit, model, data, 1)
    data = {k: jax.device_put(v) if isinstance(v, np.ndarray) else v for k, v in data.items()}
    posterior = Posterior(model, data)

    def sample(keys):
        return mapped(lambda key: chain(numpyro_nuts, posterior, key, data), keys, 1)

    theirs, their_compiling = _theirs(sample, jax.random.split(jax.random.key(0), CHAINS))
    print(
        f"| {name} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.1f}x | {compiling:.1f} s | "
        f"{their_compiling:.1f} s | {found.verdict} |",
        flush=True,
    )
    return ours / theirs


def posteriors(names):
    print("| Posterior | jaxmap | NumPyro | Lead | jaxmap's compile | NumPyro's | Verdict |")
    print("|---|---|---|---|---|---|---|")
    lead = geometric_mean([_compare(name) for name in names])
    beside_target(f"Geometric mean over {len(names)}", f"{lead:.1f}x", "at least 3x", lead >= 3)


def batch(count, peer_count):
    workload = WORKLOADS["student_t"]
    model, data = workload.model(), workload.data(count)
    ours = _ours(jm.fit_many, model, data, count)[0]
    print(f"jaxmap on {count} Student-t data sets: {ours:,.0f} ESS/s", flush=True)

    posterior, rates = Posterior(model, take(data, 0)), []
    members = np.repeat(np.arange(min(count, peer_count)), CHAINS)
    chains = jax.random.split(jax.random.key(0), len(members)), jax.device_put(take(data, members))
    for name, sampler in ("numpyro", numpyro_nuts), ("blackjax", blackjax_nuts):
        if not find_spec(name):
            print(f"{name}: skipped, since it is not installed")
            continue
        for width in _WIDTHS:

            def sample(chains, sampler=sampler, width=width):
                return mapped(lambda one: chain(sampler, posterior, *one), chains, width)

            rates.append(_theirs(sample, chains)[0])
            at_once = min(width, len(members))
            print(f"{name}, chains {at_once} at a time: {rates[-1]:,.0f} ESS/s", flush=True)
    lead = ours / max(rates)
    beside_target("Against the best of them", f"{lead:.1f}x", "at least 2x", lead >= 2)


def main():
    parser = parser_of(__doc__, [*MODELS, "batch"])
    parser.add_argument("--count", type=int, default=256, help="data sets in the batch")
    parser.add_argument("--peer-count", type=int, default=8, help="of which the peers sample")
    args = parser.parse_args()
    print(fresh(machine, *filter(find_spec, ["blackjax"])), flush=True)
    if names := [name for name in args.names or MODELS if name != "batch"]:
        fresh(posteriors, names)
    if "batch" in args.names or not args.names:
        fresh(batch, args.count, args.peer_count)


if __name__ == "__main__":
    main()
