"""The command line against the closed form of a normal volatility."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmap as jm
from jaxmap.cli import fit as command
from jaxmap.cli.arguments import parse
from jaxmap.cli.model_file import load_model
from jaxmap.fitting import fit as library
from jaxmap.fitting.store import StoredFits

MODEL = """
import numpyro.distributions as dist
from numpyro.distributions import constraints
import jaxmap as jm

def log_joint(p, data):
    return jm.Terms({}, dist.Normal(data.get("centre", 0.0), p["sigma"]).log_prob(data["r"]))

model = jm.Model(log_joint, {"sigma": jm.Param(constraints.positive)})
"""
N = 20
R = np.random.default_rng(0).normal(0, 0.01, (3, N))
S = np.sum(R**2, 1)
DAYS = pd.date_range("2026-01-01", periods=N)
FRAME = pd.DataFrame(
    {"id": np.repeat(["007", "B", "C"], N), "day": np.tile(DAYS, 3), "r": R.ravel()}
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    (path := tmp_path_factory.mktemp("model") / "m.py").write_text(MODEL)
    return load_model(path)


@pytest.fixture
def fit(jaxmap, model, monkeypatch):
    """Like `jaxmap`, with one model object for all tests, so that they share its compiles."""
    monkeypatch.setattr(command, "load_model", lambda path: model)
    FRAME.to_csv("d.csv", index=False)

    def run(line):
        code, out, err = jaxmap(f"m.py {line}")
        assert (code, err) == (0, "")
        return out

    return run


def row(out, key):
    return next(line.split() for line in out.splitlines() if line.split()[:1] == [key])


def test_groups_are_printed_and_written(fit):
    out = fit("d.csv --by id --out o.csv --plot o.svg")
    assert float(row(out, "007")[2]) == pytest.approx(np.sqrt(S[0] / N), 1e-4)
    table = pd.read_csv("o.csv", dtype={"id": str})
    assert list(table) == ["id", "status", "sigma", "sigma_sd"]
    assert list(table["id"]) == ["007", "B", "C"]
    np.testing.assert_allclose(table["sigma"], np.sqrt(S / N), 1e-4)
    assert "<svg" in Path("o.svg").read_text()


def test_the_cross_check_and_the_audit_join_the_table(fit):
    out = fit("d.csv --by id --cross-check --audit --out o.parquet --plot o.png")
    assert row(out, "id")[3:6] == ["sigma", "sigma_median", "sigma_mean"]
    table = pd.read_parquet("o.parquet")
    assert float(row(out, "B")[4]) == pytest.approx(table["sigma_median"][1], 1e-3)
    error = table["sigma_median"] - np.sqrt(S / stats.chi2.median(N - 1))
    assert np.all(np.abs(error) < 6 * table["sigma_mcse"])
    shift = (np.sqrt(S / (N - 1)) - np.sqrt(S / N)) / table["sigma_sd"]
    np.testing.assert_allclose(table["sigma_coordinate_shift"], shift, atol=3e-3)
    assert Path("o.png").read_bytes().startswith(b"\x89PNG")


def test_one_fit_has_a_row_per_parameter(fit):
    Path("d.json").write_text(json.dumps({"r": R[0].tolist()}))
    out = fit("d.json --coordinates sigma=log --cross-check --audit --out o.tsv")
    assert out.startswith("converged") and "Cross-check" in out and "Audit" in out
    table = pd.read_csv("o.tsv", sep="\t")
    assert {"parameter", "sd", "median", "nuts_sd", "verdict", "ml_shift"} < set(table)
    assert table["mode"].item() == pytest.approx(np.sqrt(S[0] / (N - 1)), 1e-4)


def test_windows_of_a_file_with_european_conventions(fit):
    longer = pd.DataFrame({"day": pd.date_range("2026-01-01", periods=2 * N), "r": R[:2].ravel()})
    longer[::-1].to_csv("e.csv", sep=";", decimal=",", date_format="%d.%m.%Y", index=False)
    fit(f"e.csv --order day --window {N} --step {N} --decimal , --dayfirst --out o.csv")
    table = pd.read_csv("o.csv")
    assert list(table["day"]) == ["2026-01-20", "2026-02-09"]
    np.testing.assert_allclose(table["sigma"], np.sqrt(S[:2] / N), 1e-4)


def test_settings_shared_and_per_group(fit):
    Path("g.csv").write_text("id,centre\nB,0.01\nC,0.01\n007,0.01\n")
    for flag in ("--set centre=0.01", "--per-group g.csv"):
        fit(f"d.csv --by id {flag} --out o.csv")
        expected = np.sqrt(np.mean((R - 0.01) ** 2, 1))
        np.testing.assert_allclose(pd.read_csv("o.csv")["sigma"], expected, 1e-4)


def test_a_misspelt_setting_is_pointed_out(fit):
    with pytest.warns(UserWarning, match="--set center had no effect"):
        command.run(parse(["fit", "m.py", "d.csv", "--by", "id", "--set", "center=0.01"]))


def test_advice_names_the_flag(fit):
    FRAME.assign(r=FRAME["r"].where(FRAME.index != 3)).to_csv("gap.csv", index=False)
    out = " ".join(fit("gap.csv --by id").split())
    assert "drop such rows with --missing drop" in out and "fit_many" not in out


def test_fits_that_are_not_ok_are_explained_once(fit):
    FRAME.assign(r=FRAME["r"].where(FRAME["id"] == "C", 0.0)).to_csv("z.csv", index=False)
    out = fit("z.csv --by id")
    assert "1 converged, 2 unbounded" in out
    assert out.count("grows without limit") == 1 and "007 and 1 more" in out


def test_a_folder_streams_parquet_and_stays_on_disk(fit, monkeypatch):
    FRAME.to_parquet("d.parquet")
    with monkeypatch.context() as patch:
        patch.setattr("jaxmap.data.segments.SEGMENT_ROWS", 2 * N)
        patch.setattr("jaxmap.cli.display.MOST_ROWS", 2)
        patch.setattr(command, "read_data", None)
        patch.setattr(library, "collect_many", None)
        patch.setattr(StoredFits, "__getattr__", lambda *_: pytest.fail("The fits were loaded."))
        assert "3 fits: 3 converged" in fit("d.parquet --by id --out run")
    np.testing.assert_allclose(jm.load("run").mode["sigma"], np.sqrt(S / N), 1e-4)
    assert "3 converged" in fit("d.csv --by id --init run")


def test_a_folder_keeps_the_checks_too(fit):
    FRAME.to_parquet("d.parquet")
    fit("d.parquet --by id --out run --audit")
    assert pd.read_parquet("run/_checks.parquet")["sigma_prior_share"].tolist() == [0, 0, 0]
    assert len(jm.load("run")) == 3


def test_reading_errors_name_the_flags(jaxmap):
    Path("m.py").write_text(MODEL)
    for content, flag in [
        (b"day;r\n1;1.234\n", "--decimal ','"),
        (b"day;r\n01/02/2026;1\n", "--dayfirst or --monthfirst"),
        (b"day;r\n\x81;1\n", "--encoding 'shift_jis'"),
    ]:
        Path("d.csv").write_bytes(content)
        code, _, err = jaxmap("m.py d.csv --order day")
        assert code == 1 and flag in err


def test_a_model_file_is_pickled_by_value_and_may_define_dataclasses(tmp_path):
    cloudpickle = pytest.importorskip("ray").cloudpickle
    source = "import dataclasses\n@dataclasses.dataclass\nclass Settings:\n    tau: 'float'\n"
    (path := tmp_path / "m.py").write_text(source + MODEL)
    pickled = cloudpickle.dumps(load_model(path))
    path.unlink()
    terms = pickle.loads(pickled).log_joint({"sigma": 1.0}, {"r": 0.5})
    assert terms.likelihood == pytest.approx(stats.norm.logpdf(0.5))


def test_every_flag_reaches_the_library(jaxmap, monkeypatch):
    seen = {}

    def record(model, data, **options):
        seen.update(options)
        raise KeyboardInterrupt

    Path("m.py").write_text(MODEL)
    FRAME.assign(desk=1, book=2).to_csv("d.csv", index=False)
    monkeypatch.setattr(jm, "fit_many", record)
    ending = jaxmap(
        "m.py d.csv --by id,desk --by book --order day --window 5 --step 2 --latest 3 --missing "
        "drop --columns X=a,b --rows r --set K=2 --set w=[1,2.5] --set on=true --set link=log "
        "--coordinates a=log,b=logit --no-prior --starts 4 --seed 0 --tol 1e-4 --marginalize u,v "
        "--init sigma=.5 --max-compiles 3 --cluster local"
    )
    assert ending == (130, "", "")
    assert seen == {
        "by": ["id", "desk", "book"],
        "order": "day",
        "window": 5,
        "step": 2,
        "latest": 3,
        "missing": "drop",
        "columns": {"X": ["a", "b"]},
        "rows": ["r"],
        "shared": {"K": 2, "w": [1, 2.5], "on": True, "link": "log"},
        "per_group": None,
        "coordinates": {"a": "log", "b": "logit"},
        "prior": False,
        "starts": 4,
        "seed": 0,
        "tol": 1e-4,
        "marginalize": ["u", "v"],
        "init": {"sigma": 0.5},
        "max_compiles": 3,
        "cluster": "local",
        "out": None,
    }


@pytest.mark.parametrize(
    ("source", "line", "cause"),
    [
        (MODEL, "none.py d.csv", "none.py: the file does not exist"),
        (MODEL, "d.csv m.py", "MODEL.py DATA"),
        ("x = 1\ndef (", "m.py d.csv", "m.py, line 2: SyntaxError"),
        ("\n\nimport absent_package", "m.py d.csv", "line 3: ModuleNotFoundError"),
        ("raise SystemExit(0)", "m.py d.csv", "SystemExit"),
        ("x = 1", "m.py d.csv", "there is no `model`"),
        ("def model(r): pass", "m.py d.csv", "from_numpyro"),
        (MODEL.replace('["r"]', '["ret"]'), "m.py d.csv", "'ret'"),
        (MODEL, "m.py none.csv", "none.csv: the file does not exist"),
        (MODEL, "m.py d.csv --by ticker", "'ticker'"),
        (MODEL, "m.py d.csv --by id --window 99", "Every data set is invalid"),
        (MODEL, "m.py d.csv --coordinates tau=log", "'tau'"),
        (MODEL, "m.py d.csv --coordinates log", "sigma=log"),
        (MODEL, "m.py d.csv --coordinates unconstrained --coordinates a=log", "combined"),
        (MODEL, "m.py d.csv --set tau=0,5", "not a number"),
        (MODEL, "m.py d.csv --set a=1 --set a=2", "more than once"),
        (MODEL, "m.py d.csv --draws 100", "--cross-check"),
        (MODEL, "m.py d.csv --out ./d.csv", "would be overwritten"),
        (MODEL, "m.py d.csv --out none/o.csv", "does not exist"),
        (MODEL, "m.py d.csv --out o.xlsx", "unknown extension"),
        (MODEL, "m.py d.csv --plot o.bmp", "unknown extension"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_and_nothing_is_written(jaxmap, source, line, cause):
    Path("m.py").write_text(source)
    Path("d.csv").write_text(text := FRAME.to_csv(index=False))
    code, out, err = jaxmap(line)
    assert code in (1, 2) and out == ""
    assert cause in err and "Traceback" not in err
    assert sorted(path.name for path in Path().iterdir()) == ["d.csv", "m.py"]
    assert Path("d.csv").read_text() == text
