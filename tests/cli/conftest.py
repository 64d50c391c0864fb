import pytest

from jaxmap.cli import cache
from jaxmap.cli.main import main


@pytest.fixture
def jaxmap(capsys, monkeypatch, tmp_path):
    """Run `jaxmap fit ...` in this process, in an empty folder: (exit code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that sys.path is restored afterwards
    monkeypatch.setattr(cache, "enable", lambda: None)  # other tests count compiles

    def run(line):
        try:
            code = main(["fit", *line.split()])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return run
