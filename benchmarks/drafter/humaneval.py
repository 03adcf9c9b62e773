"""Counts the HumanEval tasks that a model passes in each weight format, greedily and at one try.

    python benchmarks/drafter/humaneval.py HumanEval.jsonl --model HuggingFaceTB/SmolLM2-1.7B-Instruct

You supply the file, unzipped: each line has `prompt`, `entry_point`, `test` and `canonical_solution`. The model's code
runs only in Solve's sandbox, which lacks parts of Python, so these counts can be below published ones. Tasks whose own
solution does not pass there are left out and named, and answers that need what it lacks are counted as "unsupported".
With --samples it runs no code, and writes every task's answer for OpenAI's human-eval package to judge.
"""

import argparse
import asyncio
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from monokernel import Engine, MonokernelError, Request
from monokernel.bench.memory import release_memory
from monokernel.bench.prompts import read_json_lines
from monokernel.files import check_writable, write_whole
from monokernel.options import WEIGHT_FORMATS
from monokernel.solve.code_block import ENDINGS, find_code
from monokernel.solve.sandbox import Sandbox
from monokernel.solve.task import Task

STORED = "stored"
_FIELDS = ("prompt", "entry_point", "test", "canonical_solution")
_SECONDS = 10.0  # For all of a task's checks.
_CONTEXT = 2048


@dataclass(frozen=True)
class Problem:
    name: str
    prompt: str  # Imports and helpers, then a function that has only its docstring.
    solution: str
    task: Task


def read_problems(path: Path) -> list[Problem]:
    problems = []
    for number, row in read_json_lines(path):
        if not isinstance(row, dict) or not all(isinstance(row.get(field), str) for field in _FIELDS):
            raise MonokernelError(f"{path}, line {number}: a task has text under {', '.join(_FIELDS)}")
        question = f"Complete this Python function:\n\n```python\n{row['prompt'].strip()}\n```"
        try:
            task = Task(question, f"{row['test']}\nassert check({row['entry_point']}) or True")
        except MonokernelError as error:
            raise MonokernelError(f"{path}, line {number}: {error}") from None
        problems.append(Problem(str(row.get("task_id", number)), row["prompt"], row["canonical_solution"], task))
    return problems


async def judge(problems: Sequence[Problem], codes: Sequence[str]) -> list[str]:
    """Each code follows its prompt, so it may be the function's body or the whole function again."""
    async with Sandbox(_SECONDS) as sandbox:
        verdicts = await asyncio.gather(
            *(sandbox.test(f"{p.prompt}\n{code}", p.task) for p, code in zip(problems, codes, strict=True))
        )
    return [verdict.failure.outcome if verdict.failure else "passed" for verdict in verdicts]


def judgeable(problems: Sequence[Problem]) -> list[Problem]:
    own = asyncio.run(judge(problems, [problem.solution for problem in problems]))
    return [problem for problem, outcome in zip(problems, own, strict=True) if outcome == "passed"]


def write_samples(file: Path, problems: Sequence[Problem], codes: Sequence[str]) -> None:
    rows = ({"task_id": p.name, "completion": f"\n{code}"} for p, code in zip(problems, codes, strict=True))
    write_whole(file, "".join(f"{json.dumps(row)}\n" for row in rows))


def write_code(engine: Engine, problem: Problem, tokens: int) -> str:
    request = Request(problem.task.text, max_tokens=tokens, temperature=0, repetition_penalty=1, stop=ENDINGS)
    return find_code(engine.generate(request).content, whole=True)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, formats = parser.add_argument, (STORED, *WEIGHT_FORMATS)
    add("tasks", type=Path)
    add("--model")
    add("--drafter", help="it changes the time, and never the count")
    add("--weights", nargs="+", choices=formats, default=formats)
    add("--tokens", type=int, default=512, help="the most in an answer (default: %(default)s)")
    add("--samples", type=Path, metavar="FOLDER", help="gets FORMAT.jsonl for each format, in place of the counts")
    args = parser.parse_args()

    given = read_problems(args.tasks)
    if args.samples:
        check_writable(args.samples / f"{args.weights[0]}.jsonl")
    problems = given if args.samples else judgeable(given)
    left_out = [problem.name for problem in given if problem not in problems]
    if not problems:
        raise MonokernelError(f"{args.tasks} has no task whose own solution passes in the sandbox")
    for format in args.weights:
        weights = None if format == STORED else format
        with Engine.load(args.model, weights=weights, drafter=args.drafter, context=_CONTEXT, max_batch=1) as engine:
            codes = [write_code(engine, problem, args.tokens) for problem in problems]
        setup = {name: getattr(engine.info, name) for name in ("model", "weights", "backend", "device", "drafter")}
        del engine
        release_memory()
        if args.samples:
            write_samples(file := args.samples / f"{format}.jsonl", problems, codes)
            found: dict[str, object] = {"samples": str(file)}
        else:
            found = {"passed": 0, **Counter(asyncio.run(judge(problems, codes))), "left_out": left_out}
        print(json.dumps({**setup, "tasks": len(problems), **found}), flush=True)


if __name__ == "__main__":
    try:
        main()
    except MonokernelError as error:
        raise SystemExit(str(error)) from None
