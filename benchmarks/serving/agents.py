"""Runs real coding agents through a task that reads a file, edits it and runs a command. Exits with 1 if one fails.

The model is a script behind SmolLM2's real tokenizer and template. It takes each step only once the last one's result
is in its prompt. Each agent found on PATH is run with a new home folder and none of this environment, in a network
namespace that has nothing but loopback; so this needs Linux's `unshare` and `ip`.
"""

import argparse
import json
import logging
import operator
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from isolation import isolate
from paced import PacedBackend, paced_engine

from monokernel import Request
from monokernel.backends.base import Job
from monokernel.runtime.internals import loaded_model
from monokernel.server import ServerSettings
from monokernel.server.listener import listen, url
from monokernel.server.run import Server
from monokernel.server.state import EngineState

KEY, CONTEXT = "a-key-for-this-run", 32_768
TASK = "Mend the sum in add.py, and run it."
WRONG, RIGHT = "    return a - b", "    return a + b"
SOURCE = """\
def add(a, b):  # marigold
{}


print("total", add(40, 2), file=open("ran.txt", "w"))
print("total", add(40, 2))
"""
RUN = "python3 add.py"
DONE = "The sum is mended."


def call(name: str, **arguments: Any) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@dataclass(frozen=True)
class Agent:
    arguments: list[str]
    steps: list[tuple[str, str]]  # What the prompt must hold, and what the model then says.
    environment: dict[str, str] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # In its home folder.


def three_calls(read: str, edit: str, run: str) -> list[tuple[str, str]]:
    return [(TASK, read), ("marigold", edit), (RIGHT, run), ("total 42", DONE)]


def codex(address: str, source: Path) -> Agent:
    config = f"""\
model = "monokernel"
model_provider = "monokernel"
model_context_window = {CONTEXT}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.monokernel]
name = "monokernel"
base_url = "{address}/v1"
env_key = "MONOKERNEL_API_KEY"
"""
    patch = f"*** Begin Patch\n*** Update File: add.py\n@@\n-{WRONG}\n+{RIGHT}\n*** End Patch"
    steps = three_calls(
        *(call("exec_command", cmd=cmd) for cmd in ("cat add.py", f"apply_patch <<'EOF'\n{patch}\nEOF", RUN))
    )
    arguments = ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK]
    return Agent(arguments, steps, {"MONOKERNEL_API_KEY": KEY}, {".codex/config.toml": config})


def claude(address: str, source: Path) -> Agent:
    steps = three_calls(
        call("Read", file_path=str(source)),
        call("Edit", file_path=str(source), old_string=WRONG, new_string=RIGHT),
        call("Bash", command=RUN),
    )
    environment = {
        "ANTHROPIC_BASE_URL": address,
        "ANTHROPIC_API_KEY": KEY,
        "ANTHROPIC_MODEL": "monokernel",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "4096",  # It sets this much of the context aside.
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    return Agent(["--print", TASK, "--allowedTools", "Read", "Edit", f"Bash({RUN})"], steps, environment)


def opencode(address: str, source: Path) -> Agent:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{address}/v1", "apiKey": KEY},
        "models": {"monokernel": {"limit": {"context": CONTEXT, "output": 8192}}},
    }
    config = {"model": "local/monokernel", "provider": {"local": provider}, "autoupdate": False, "share": "disabled"}
    steps = three_calls(
        call("read", filePath=str(source)),
        call("edit", filePath=str(source), oldString=WRONG, newString=RIGHT),
        call("bash", command=RUN),
    )
    offline = dict.fromkeys(("OPENCODE_DISABLE_MODELS_FETCH", "OPENCODE_DISABLE_LSP_DOWNLOAD"), "1")
    return Agent(
        ["run", "--title", "Sum", TASK], steps, offline, {".config/opencode/opencode.json": json.dumps(config)}
    )


def aider(address: str, source: Path) -> Agent:
    """It reads the file itself, takes the edit from the answer's text, and then runs its test command."""
    edit = f"{DONE}\n\nadd.py\n```python\n{SOURCE.format(RIGHT)}```\n"
    environment = {"OPENAI_API_BASE": f"{address}/v1", "OPENAI_API_KEY": KEY, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    quiet = ["--no-analytics", "--no-check-update", "--no-show-release-notes", "--no-show-model-warnings", "--no-git"]
    task = ["--message", TASK, "--auto-test", "--test-cmd", RUN, "--no-pretty", "add.py"]
    return Agent(["--model", "openai/monokernel", *quiet, *task], [("marigold", edit)], environment)


AGENTS: dict[str, Callable[[str, Path], Agent]] = {each.__name__: each for each in (codex, claude, opencode, aider)}


class ScriptedModel:
    def __init__(self) -> None:
        self.engine = paced_engine(PacedBackend(self._answer, rate=2000, context=CONTEXT))
        self.steps: list[tuple[str, str]] = []
        self.prompts: list[list[int]] = []  # Those that it took a step for.

    def _answer(self, job: Job) -> list[int]:
        prompt = b"".join(map(self.engine.token_bytes, job.prompt)).decode(errors="replace")
        awaited, text = self.steps[min(len(self.prompts), len(self.steps) - 1)]
        if awaited in prompt and len(self.prompts) < len(self.steps):
            self.prompts.append(list(job.prompt))
        else:
            text = "That is not what I expected."
        codec = loaded_model(self.engine).codec
        assert codec
        return [*self.engine.encode(Request(text, raw=True)), min(codec.eos)]

    def reusable(self) -> list[str]:
        """Of each prompt, how much the next one begins with, which a prefix cache would hold."""
        return [
            f"{sum(takewhile(bool, map(operator.eq, earlier, later))):,} of {len(earlier):,}"
            for earlier, later in pairwise(self.prompts)
        ]


@contextmanager
def serving(model: ScriptedModel) -> Iterator[str]:
    server = Server(ServerSettings(api_key=KEY, aliases=("*",), drain_seconds=0), EngineState(model.engine))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url(listener)
        finally:
            server.should_exit = True
            thread.join()


def try_agent(name: str, program: str, address: str, model: ScriptedModel) -> bool:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        home, work = Path(folder, "home"), Path(folder, "work")
        agent = AGENTS[name](address, source := work / "add.py")
        home.mkdir()
        for path, text in {
            source: SOURCE.format(WRONG),
            **{home / at: text for at, text in agent.files.items()},
        }.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        model.steps, model.prompts = agent.steps, []

        def run(*arguments: str) -> str:
            environment = {"PATH": os.environ["PATH"], "HOME": str(home), "LANG": "C.UTF-8", **agent.environment}
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
            done = subprocess.run([program, *arguments], cwd=work, env=environment, timeout=300, **streams)
            return f"{done.stdout}{done.stderr}"

        version, output = run("--version").splitlines()[0], run(*agent.arguments)
        ran = (work / "ran.txt").exists() and (work / "ran.txt").read_text() == "total 42\n"
        passed = ran and source.read_text() == SOURCE.format(RIGHT) and DONE in output
    print(f"{name} ({version}): {'passed' if passed else 'FAILED'}, in {len(model.prompts)} turns", flush=True)
    print(f"  reusable prompt tokens: {'; '.join(model.reusable()) or 'no follow-up'}" if passed else output[-3000:])
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("agents", nargs="*", metavar="AGENT", help=f"of {', '.join(AGENTS)} (default: all)")
    args = parser.parse_args()
    programs = {name: shutil.which(name) if name in AGENTS else None for name in args.agents or AGENTS}
    if missing := [name for name, program in programs.items() if program is None]:
        parser.error(f"not a known agent on PATH: {', '.join(missing)}")
    isolate()
    logging.basicConfig(format="  %(message)s", stream=sys.stdout)
    logging.getLogger("monokernel").setLevel(logging.INFO)
    model = ScriptedModel()
    with serving(model) as address:
        results = [try_agent(name, str(program), address, model) for name, program in programs.items()]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
