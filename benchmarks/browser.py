"""How far the page is behind a 4,000-token answer, in Chromium. Exits with 1 if a target is missed."""

import argparse
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import median

from playwright.sync_api import Browser, sync_playwright

HERE = Path(__file__).parent
PROBE = (HERE / "browser_probe.js").read_text(encoding="utf-8").rstrip().removesuffix(";")
SHAPES = ("mixed", "code", "cut")
RATES = (3000, 10_000)
TURNS = 10
FIRST_MS, LAST_MS, GROWTH, SHARE_OF_CHATBOT = 100, 150, 1.5, 0.1
PATIENCE_SECONDS = 20


@dataclass(frozen=True)
class Lag:
    first: float  # Milliseconds from Enter to the first painted text.
    last: float  # From the making of the last token to its paint.
    formatted: float  # From the same moment until all the text is formatted.
    rate: float  # What the source reached.
    finished: bool

    @classmethod
    def median(cls, lags: list["Lag"]) -> "Lag":
        first, last, formatted, rate, _ = map(median, zip(*map(astuple, lags), strict=True))
        return cls(first, last, formatted, rate, all(lag.finished for lag in lags))


@dataclass(frozen=True)
class Site:
    design: str
    port: int
    process: subprocess.Popen[str]

    def converse(self, browser: Browser, shape: str, rate: int, turns: int) -> list[Lag]:
        """One conversation in a fresh tab."""
        assert self.process.stdout
        ours = self.design == "playground"
        with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
            page = context.new_page()
            page.goto(f"http://127.0.0.1:{self.port}/")
            if ours:
                page.wait_for_selector("#speed-chart svg")
                page.click("#settings > button")
                page.get_by_role("spinbutton", name="Max tokens").fill("8192")
                page.click("#settings > button")
            lags = []
            for turn in range(turns):
                mark = f"Finis{turn}"
                page.fill("#prompt textarea", f"{shape} {rate} {mark}")
                page.wait_for_timeout(1000)
                page.evaluate(PROBE, [".answer > .markdown" if ours else ".bot.message", mark, PATIENCE_SECONDS])
                page.keyboard.press("Enter")
                painted = page.evaluate("painted")
                made, reached = map(float, self.process.stdout.readline().split())
                first, last, formatted = (painted[name] * 1000 for name in ("first", "last", "formatted"))
                lags.append(
                    Lag(
                        first - painted["sent"] * 1000,
                        last - made * 1000,
                        formatted - made * 1000,
                        reached,
                        painted["finished"],
                    )
                )
            return lags


@contextmanager
def site(design: str) -> Iterator[Site]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, str(HERE / "browser_source.py"), design, str(port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            while not _listening(port):
                if process.poll() is not None:
                    sys.exit(f"The {design} server did not start.")
                time.sleep(0.2)
            yield Site(design, port, process)
        finally:
            process.kill()


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def show(design: str, shape: str, rate: int, turn: int, lag: Lag) -> None:
    last = f"{'' if lag.finished else '>'}{lag.last:,.0f}"
    formatted = f"{lag.formatted:,.0f}" if design == "playground" else "-"
    row = f"{design:18}{shape:7}{rate:>7,}{lag.rate:>9,.0f}{turn:>6}{lag.first:>13,.0f}{last:>12}{formatted:>11}"
    print(row, flush=True)


def misses(one: Lag, ten: Lag, chatbot: Lag) -> list[str]:
    targets = {
        f"first paint within {FIRST_MS} ms": max(one.first, ten.first) <= FIRST_MS,
        f"last token within {LAST_MS} ms": max(one.last, ten.last) <= LAST_MS,
        f"turn ten's first paint within {GROWTH}x of turn one's": ten.first <= GROWTH * one.first,
        f"turn ten's last token within {GROWTH}x of turn one's": ten.last <= GROWTH * one.last,
        "a tenth of gr.Chatbot's lag": one.last <= SHARE_OF_CHATBOT * chatbot.last,
    }
    return [target for target, met in targets.items() if not met]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="conversations behind each median")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    args = parser.parse_args()
    cases = [(shape, rate) for shape in args.shapes for rate in RATES]
    missed, plain = [], {}
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=os.environ.get("CHROMIUM") or shutil.which("chromium"))
        print(f"Chromium {browser.version}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. Times are in ms.")
        print("design            text      asked  reached  turn  first paint  last token  formatted")
        for design in ("chatbot-30hz", "chatbot"):
            for case in cases:
                with site(design) as server:  # A new one each time: it may still be busy with the last answer.
                    plain[case] = server.converse(browser, *case, turns=1)[0]
                show(design, *case, 1, plain[case])
        with site("playground") as server:
            for shape, rate in cases:
                runs = [server.converse(browser, shape, rate, TURNS) for _ in range(args.runs)]
                one, ten = (Lag.median([run[turn] for run in runs]) for turn in (0, -1))
                show("playground", shape, rate, 1, one)
                show("playground", shape, rate, TURNS, ten)
                missed += [f"{shape} at {rate:,}: {target}" for target in misses(one, ten, plain[shape, rate])]
    print("\n".join(f"Missed, {miss}" for miss in missed) or "Every target is met.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
