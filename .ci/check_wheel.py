"""Builds the wheel from the sdist, checks what it holds, installs it, and uses it from another folder."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
import zipfile
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

ROOT = Path(__file__).resolve().parents[1]
# The checkout's folders, and where the wheel puts them.
FOLDERS = {"engine/monokernel": "monokernel"} | {
    name: f"monokernel/{name}" for name in ("kernels", "prompts", "static")
}
DAYS = "The days of the week: Monday, Tuesday, Wednesday,"
LISTENING = "Listening on "


def output(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True, timeout=600).stdout


def check_contents(wheel):
    expected = set()
    for source, target in FOLDERS.items():
        files = [file for file in (ROOT / source).rglob("*") if file.is_file() and "__pycache__" not in file.parts]
        assert files, f"{source} is empty"
        expected |= {f"{target}/{file.relative_to(ROOT / source).as_posix()}" for file in files}
    with zipfile.ZipFile(wheel) as archive:
        found = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert found == expected, f"missing: {sorted(expected - found)}; not wanted: {sorted(found - expected)}"


def install(wheel, folder):
    """A new environment that borrows this one's dependencies. A .pth file doesn't pass on the editable install."""
    venv.create(folder)
    python = folder / "bin" / "python"
    site = output(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=folder).strip()
    Path(site, "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    output(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", wheel, cwd=folder)
    output(python, "-m", "pip", "install", "--no-index", wheel, cwd=folder)  # The tested versions fit its ranges.
    kernels = output(python, "-c", "from monokernel.paths import KERNELS; print(KERNELS)", cwd=folder).strip()
    assert Path(kernels) == Path(site, "monokernel", "kernels").resolve(), kernels
    return folder / "bin" / "monokernel"


def check_commands(monokernel, cwd):
    assert "Backend" in output(monokernel, "doctor", cwd=cwd)
    model = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    answer = output(monokernel, "generate", *model, "--raw", "--max-tokens", "4", "--json", DAYS, cwd=cwd)
    assert json.loads(answer)["text"] == " Thursday, Friday,", answer

    command = [monokernel, "serve", *model, "--port", "0"]
    with subprocess.Popen(command, cwd=cwd, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if LISTENING in line).partition(LISTENING)[2].split()[0]
            check_server(url.rstrip("/"))
        finally:
            server.terminate()
    assert server.returncode == 0, f"the server exited with {server.returncode}"


def check_server(url):
    get = build_opener(ProxyHandler({})).open
    deadline = time.monotonic() + 300
    while True:
        try:
            get(f"{url}/health", timeout=60).close()
            break
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)
    with get(url, timeout=60) as page:
        assert b"monokernel" in page.read()


def main():
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        output(sys.executable, "-m", "build", "--quiet", "--outdir", folder, ROOT, cwd=folder)
        (wheel,) = folder.glob("*.whl")
        check_contents(wheel)
        check_commands(install(wheel, folder / "environment"), folder)
        print(f"{wheel.name} holds the package alone, and works from another folder.")


if __name__ == "__main__":
    main()
