"""Measures the GPU figures that the docs and the calculator use, and sets each beside its target for an H100.

    python benchmarks/figures.py measured.json                 # the docs' tables
    python benchmarks/figures.py measured.json long ranks      # only these groups
    python benchmarks/figures.py measured.json baselines       # torch.compile and transformers, which are slow
    python benchmarks/figures.py measured.json --match batch   # the cases whose options match
    python benchmarks/figure_docs.py measured.json             # anywhere: adopt them

The file is saved after each case, and keeps the cases that are not run again. One that fails does not stop the others.
Exits with 1 if one failed or missed its target.
"""

import argparse
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch
from figure_cases import GROUPS, USUAL_GROUPS, Trial

from monokernel import DeviceLostError, Engine, MonokernelError
from monokernel.backends.cuda import source
from monokernel.backends.cuda.plan import multi_token, plan_ranks
from monokernel.backends.cuda.runtime import CudaRuntime
from monokernel.bench.measure import measure
from monokernel.bench.memory import release_memory
from monokernel.bench.speculation import compare_speculation
from monokernel.bench.timeline import trace
from monokernel.cli import parser as command_line
from monokernel.cli.commands.bench_options import checked_workload
from monokernel.estimate.figures import Case, Figures, read_figures, write_figures
from monokernel.files import check_writable
from monokernel.gpus import card_of
from monokernel.model.kv import with_kv
from monokernel.model.precision import quantised_spec
from monokernel.model.presets import SHAPES
from monokernel.options import CPU_MODEL
from monokernel.runtime.engine import engine_from_weights
from monokernel.runtime.internals import finish_loading, loaded_model
from monokernel.weights.random import RandomWeights

Json = dict[str, Any]


def options_of(case: Case) -> list[str]:
    """Those of `monokernel bench`."""
    words = ["--model", CPU_MODEL] if case.real else ["--shape", case.shape]
    for name, value in case.changes().items():
        if name not in ("shape", "real", "sampling", "profile"):
            words += [f"--{name}", str(value)]
    return words + case.sampling.split() + ["--profile"] * case.profile


def arguments_of(trial: Trial) -> list[str]:
    return ["bench", *options_of(trial.case), *["--runs", str(trial.runs)] * (trial.case.workload != "prompts")]


def load_options(trials: list[Trial]) -> Json:
    """No more than the trials need between them."""
    workloads = [checked_workload(command_line().parse_args(arguments_of(trial))) for trial in trials]
    return {
        "backend": trials[0].case.backend,
        "context": max(workload.context + workload.tokens for workload in workloads),
        "speculate": any(trial.case.workload for trial in trials),
        "max_batch": max(workload.batch for workload in workloads),
        "kv": trials[0].case.kv,
        "ranks": trials[0].case.ranks,
    }


def compile_together(loads: list[list[Trial]]) -> None:
    """On every core, so that each load finds its kernels cached. One that fails here fails there, and is reported."""
    runtime, programs = CudaRuntime(), []
    for trials in loads:
        case, options = trials[0].case, load_options(trials)
        with suppress(MonokernelError):
            spec = with_kv(quantised_spec(SHAPES[case.shape], case.weights), case.kv)
            plan = plan_ranks(spec, [runtime.gpu], case.ranks)
            if options["speculate"] or options["max_batch"] > 1:
                programs.insert(0, source.decode_program(multi_token(plan)))  # The slowest start first.
            programs += [source.decode_program(plan), source.repack_program(plan)]
            if plan.spec.experts:
                programs.append(source.moe_prefill_program(plan))
            if plan.spec.state_values:
                programs.append(source.delta_prefill_program(plan))
            if any(trial.case.profile for trial in trials):
                programs.append(source.decode_program(replace(plan, traced=True)))
    with ThreadPoolExecutor() as pool:
        for program in dict.fromkeys(programs):
            pool.submit(runtime.compile, program)


def load(case: Case, options: Json, model: str) -> Engine:
    if torch.cuda.is_initialized():  # Earlier loads' streams each keep one. No graph that uses them is left.
        torch._C._cuda_clearCublasWorkspaces()
    release_memory()
    if case.real:
        engine = Engine.load(model, weights=case.weights, drafter="none", **options)
    else:
        engine = engine_from_weights(RandomWeights(SHAPES[case.shape]), name=case.shape, format=case.weights, **options)
    finish_loading(engine)
    return engine


def run_bench(engine: Engine, arguments: list[str]) -> Json:
    """What `monokernel` would measure with these arguments, on an engine that is already loaded."""
    args = command_line().parse_args(arguments)
    workload = checked_workload(args)
    if args.profile:
        stages = trace(engine, workload.context + workload.tokens // 2).by_stage()
        return {"stage_microseconds": {stage.name: round(stage.elapsed, 1) for stage in stages}}
    if args.workload:
        result = compare_speculation(engine, args.workload, workload, lambda *_: None)
        found = {key: getattr(result, key) for key in ("tokens_per_second", "speedup", "tokens_per_step")}
        found |= {"left_out": len(result.left_out)} if args.workload == "prompts" else {}
    else:
        result = measure(engine, workload, lambda *_: None)
        found = {key: getattr(result, key) for key in ("tokens_per_second", "first_token_ms", "bandwidth_share")}
        if engine.info.context == workload.context + workload.tokens and engine.info.max_batch == 1:
            found["peak_memory_bytes"] = result.peak_memory_bytes
        if result.routing:
            found["effective_share"] = result.routing.effective_experts / result.routing.experts
    return {key: round(value, 4) for key, value in found.items() if value is not None} | {"runs": len(result.runs)}


class Session:
    """Saves each result, and judges it."""

    def __init__(self, path: Path) -> None:
        check_writable(path)
        self.path, self.all_met = path, True
        self._figures: Figures = read_figures(path) if path.exists() else {}
        self._rates: dict[Case, float] = {}

    def record(self, trial: Trial, device: str, found: Json) -> str:
        case, card = trial.case, card_of(device)
        # Cards of one kind differ by more than sampling costs, so a ratio is only to a figure of this session.
        plain = Case(case.shape, case.real, case.weights)
        if (
            (case.sampling or case.ranks or case.backend != plain.backend)
            and plain in self._rates
            and not case.workload
        ):
            found["speedup"] = round(found["tokens_per_second"] / self._rates[plain], 4)
        if case == plain:
            self._rates[case] = found["tokens_per_second"]
        source = f"benchmarks/figures.py, {datetime.now(UTC).date()}"
        self._figures.setdefault(card.name if card else device, {})[case] = found | {"source": source}
        write_figures(self.path, self._figures)

        cells = [f"{found['tokens_per_second']:,.0f} tokens/s"] if "tokens_per_second" in found else ["traced"]
        for targets, sign in ((trial.at_least, 1), (trial.at_most, -1)):
            for key, bound in targets.items():
                if key in found:
                    met = sign * found[key] >= sign * bound
                    cells.append(f"{key} {found[key]:,.4g} {'meets' if met else 'MISSES'} {bound:,.4g}")
                    self.all_met &= met
                else:
                    cells.append(f"{key} unknown")
        return f"{case.backend} on {device}, " + "; ".join(cells)

    def fail(self, error: object) -> str:
        self.all_met = False
        return f"FAILED: {error}"


def run_load(trials: list[Trial], model: str, session: Session) -> None:
    def report(name: str, line: str) -> None:
        nonlocal start
        print(f"{name} ({time.perf_counter() - start:.0f} s): {line}", flush=True)
        start = time.perf_counter()

    start, name = time.perf_counter(), f"Loading {trials[0].case.shape}"
    try:
        with load(trials[0].case, load_options(trials), model) as engine:
            report(name, engine.info.weights)
            card = loaded_model(engine).backend.device  # Without its count of ranks.
            for trial in trials:
                name = " ".join(options_of(trial.case))
                try:
                    report(name, session.record(trial, card, run_bench(engine, arguments_of(trial))))
                except DeviceLostError:
                    raise
                except MonokernelError as error:
                    report(name, session.fail(error))
    except DeviceLostError:
        raise
    except MonokernelError as error:
        report(name, session.fail(error))


def chosen_loads(groups: list[str], pattern: str, backend: str | None = None) -> list[list[Trial]]:
    loads = []
    for trials in (trials for group in groups or USUAL_GROUPS for trials in GROUPS[group]):
        kept = [trial for trial in trials if re.search(pattern, " ".join(options_of(trial.case)))]
        if any(trial.case.sampling for trial in kept) and trials[0] not in kept:
            kept.insert(0, trials[0])  # For the ratio.
        loads.append([replace(trial, case=replace(trial.case, backend=backend)) for trial in kept] if backend else kept)
    return list(filter(None, loads))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--match", type=re.compile, default="", metavar="REGEX", help="of a case's `bench` options")
    parser.add_argument("--model", default=CPU_MODEL, help="SmolLM2's name or folder")
    parser.add_argument("--backend", help="run every case on this one, as a trial without a GPU")
    options = parser.parse_intermixed_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {min(unknown)}; use {', '.join(GROUPS)}")
    if not (loads := chosen_loads(options.groups, options.match, options.backend)):
        parser.error(f"no case's options match {options.match.pattern}")
    try:
        session = Session(options.file)
        if in_kernel := [trials for trials in loads if trials[0].case.backend == "monokernel"]:
            compile_together(in_kernel)
        for trials in loads:
            run_load(trials, options.model, session)
    except MonokernelError as error:
        parser.exit(1, f"{error}\n")
    return 0 if session.all_met else 1


if __name__ == "__main__":
    raise SystemExit(main())
