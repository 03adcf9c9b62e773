"""The file of GPU figures, and the scripts that write it and that make the docs from it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from monokernel import MonokernelError
from monokernel.estimate.figures import SHIPPED, Case, read_figures, write_figures
from monokernel.estimate.measurements import read_rows, rows_of

ROOT = Path(__file__).parents[2]


def script(name, *arguments):
    command = [sys.executable, ROOT / "benchmarks" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_the_shipped_file_is_as_the_script_writes_it(tmp_path):
    write_figures(path := tmp_path / "figures.json", read_figures())
    assert path.read_text() == SHIPPED.read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [('"version": 1', '"version": 2', "version is 2"), ('"shape"', '"form"', "do not hold cases.*form")],
)
def test_another_version_or_layout_is_named(tmp_path, old, new, message):
    (path := tmp_path / "figures.json").write_text(SHIPPED.read_text().replace(old, new))
    with pytest.raises(MonokernelError, match=message):
        read_figures(path)


def test_the_calculator_has_one_value_for_a_case():
    cases = [(row.shape, row.weights, row.gpu, row.context) for row in read_rows()]
    assert len(cases) == len(set(cases)) > 20


def test_the_calculator_is_not_fitted_to_ranks_lanes_or_an_fp8_cache():
    plain = Case("qwen2.5-coder-7b")
    cases = (plain, Case(plain.shape, ranks=4), Case(plain.shape, kv="fp8"), Case("laneformer-2b"))
    figures = {"H100": {case: {"tokens_per_second": rate, "source": "a test"} for rate, case in enumerate(cases, 1)}}
    assert [row.tokens_per_second for row in rows_of(figures)] == [1]


def test_the_docs_show_the_shipped_figures():
    run = script("figure_docs.py", "--check")
    assert (run.returncode, run.stdout, run.stderr) == (0, "", "")


def test_a_new_figure_makes_its_tables_and_charts_stale(tmp_path):
    case = Case("qwen2.5-coder-1.5b")
    write_figures(tmp_path / "new.json", {"H100": {case: read_figures()["H100"][case] | {"tokens_per_second": 700}}})
    run = script("figure_docs.py", "--check", tmp_path / "new.json")
    stale = {line.split()[0] for line in run.stdout.splitlines()}
    assert run.returncode == 1
    assert stale >= {"docs/performance.md", "docs/estimate.md", "docs/context.png", "docs/batch.png"}


def test_measuring_names_its_backend_and_device_keeps_other_cases_and_fails_at_a_missed_target(tmp_path, tiny_model):
    path = shutil.copy(SHIPPED, tmp_path)
    run = script("figures.py", path, "--model", tiny_model, "--backend", "pytorch", "--match", "Instruct$")
    found = read_figures(Path(path))
    (device,) = found.keys() - read_figures().keys() or ["H100"]
    figures = found[device].pop(Case("smollm2-135m", real=True, backend="pytorch"))
    assert figures["runs"] == 5
    assert run.returncode == ("MISSES" in run.stdout) == (figures["tokens_per_second"] < 3000)
    assert {card: cases for card, cases in found.items() if cases} == read_figures()
