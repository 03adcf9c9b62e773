"""Matches the lists in which a quantised model's config names the modules that it leaves out.

This only tells the memory that it needs before a download, since the tensors themselves are checked after it.
So a regular expression that could take long is taken not to match.
"""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

MOST_EXPRESSIONS = 256
_EXPRESSION_SECONDS = 0.1  # Of CPU time, for all of them together.
_EXPERT = re.compile(r"experts\D{1,9}(\d{1,9})")


def matches(patterns: Sequence[str], modules: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each module that a pattern names, perhaps more than once: as it is given, and as the pattern has it.

    A pattern is part of a dotted name, with `*` for every number, or the rest; or `re:` and a regular expression.
    In `modules`, expert 0 stands for whichever one a pattern names.
    """
    expressions = [pattern for pattern in patterns if pattern.startswith("re:")]
    names = [pattern for pattern in patterns if not pattern.startswith("re:")]
    return chain(_by_name(names, modules), _by_expression(expressions[:MOST_EXPRESSIONS], modules))


def _by_name(patterns: Iterable[str], modules: Sequence[str]) -> Iterator[tuple[str, str]]:
    """In time that grows with the sum of their numbers, and not the product."""
    wanted = {re.sub(r"(?<=experts\.)\d+", "0", pattern).rstrip("*").rstrip("."): pattern for pattern in patterns}
    starred = any("*" in pattern for pattern in wanted)
    for module in modules if wanted else ():
        for name in {module, re.sub(r"[0-9]+", "*", module)} if starred else {module}:
            parts = name.split(".")
            for run in (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end)):
                if run in wanted:
                    yield module, _with_expert_of(wanted[run], module)


def _by_expression(patterns: Iterable[str], modules: Sequence[str]) -> Iterator[tuple[str, str]]:
    deadline = time.thread_time() + _EXPRESSION_SECONDS
    for pattern in filter(_is_quick, patterns):
        try:
            expression = re.compile(pattern.removeprefix("re:"))
        except (re.error, OverflowError):
            continue
        for module in modules:
            if found := next(filter(expression.match, (module, _with_expert_of(pattern, module))), None):
                yield module, found
            if time.thread_time() > deadline:
                return


def _is_quick(pattern: str) -> bool:
    """Few repeats and choices, no repeated group, and no flag or comment that could hide one."""
    counts = len(pattern), len(re.findall(r"[*+?{]", pattern)), pattern.count("("), pattern.count("|")
    within = all(count <= most for count, most in zip(counts, (200, 3, 3, 12), strict=True))
    return within and not re.search(r"\)[*+{]|\(\?[^:=!]", pattern)


def _with_expert_of(pattern: str, module: str) -> str:
    named = _EXPERT.search(pattern)
    return module.replace("experts.0.", f"experts.{named[1]}.") if named else module
