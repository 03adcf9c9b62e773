"""The playground in a browser tab, driven as a visitor drives it."""

from pathlib import Path

import pytest

expect = pytest.importorskip("playwright.sync_api").expect


class Tab:
    def __init__(self, page, address, ready=True):
        self.page, self.address, self.problems = page, address.partition("#")[0].rstrip("/") + "/", []
        page.on("pageerror", lambda error: self.problems.append(error))
        page.on("dialog", lambda dialog: (self.problems.append(dialog.message), dialog.dismiss()))
        page.on("request", self._note_outside)
        self.prompt = page.locator("#prompt textarea")
        self.turns = page.locator("#conversation .turn")
        self.answers = page.locator("#conversation .answer > .markdown")
        self.code = page.get_by_label("Code to edit")
        self.figures = self.turns.locator(".figures")
        self.notice = page.locator("#notice")
        page.goto(address)
        if ready:
            self.wait_ready()

    def _note_outside(self, request):
        if not request.url.startswith((self.address, "data:", "blob:")):
            self.problems.append(f"outside request: {request.url}")

    def wait_ready(self):
        expect(self.page.locator("#status")).to_have_text("Ready")

    def reload(self):
        self.page.reload()
        self.wait_ready()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def open_tab(self, name):
        self.page.get_by_role("tab", name=name).click()

    def send(self, text):
        self.prompt.fill(text)
        self.prompt.press("Enter")

    def paste_code(self, code):
        self.button("Paste code").click()
        self.code.fill(code)

    def ask(self, text):
        """Sends, and waits for the whole answer."""
        count = self.turns.count()
        self.send(text)
        self.wait_answered(count + 1)

    def wait_answered(self, turns, timeout=30_000):
        expect(self.turns.locator("footer .actions")).to_have_count(turns, timeout=timeout)

    def open_settings(self):
        self.page.get_by_role("button", name="Settings").click()
        # Gradio mounts the fields only now, and drops what is typed in their first frame or two.
        self.page.get_by_label("System prompt").wait_for()
        self.page.evaluate("async () => { for (let i = 0; i < 3; i++) await new Promise(requestAnimationFrame); }")

    def setting(self, label):
        return self.page.locator("#settings").get_by_role("spinbutton", name=label)

    def copied(self, button):
        button.click()
        return self.page.evaluate("navigator.clipboard.readText()")

    def download(self, name):
        with self.page.expect_download() as download:
            self.button(name).click()
        return Path(download.value.path()).read_bytes()

    def import_file(self, data):
        with self.page.expect_file_chooser() as chooser:
            self.button("Import").click()
        chooser.value.set_files({"name": "chat.json", "mimeType": "application/json", "buffer": data})

    def chart(self, selector, until):
        """The Plotly figure, once the JavaScript condition `until` holds of its `data` and `layout`."""
        figure = (
            f"(({{ data, layout }}) => data && ({until}) && {{ data, layout }})(document.querySelector('{selector}'))"
        )
        return self.page.wait_for_function(figure).json_value()


def prompt_of(job):
    """What a scripted backend was asked, without the template's special tokens."""
    return bytes(token for token in job.prompt if token < 256).decode()
