import os
import re
import shutil
from pathlib import Path
from threading import Thread

import pytest
from huggingface_hub import constants, hf_api, hf_hub_download

from monokernel import Engine, ModelError, Request, RequestError
from monokernel.files import MIB
from monokernel.weights.hub import locate
from tests.support.checkpoints import edit_json, save_checkpoint
from tests.support.hub import COMMIT, FakeHub

NAME = "tests/tiny"
LATER = "b" * 40
SMALL_FILES = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}


@pytest.fixture
def hub(monkeypatch, tmp_path, tiny_model):
    with FakeHub() as hub:
        Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        hub.models[NAME] = shutil.copytree(tiny_model, tmp_path / "served")
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        yield hub
        hub.shutdown()


@pytest.fixture
def later(hub, tmp_path):
    """A second commit, with other sizes and so other answers. No branch leads to it yet."""
    hub.later[LATER] = save_checkpoint(tmp_path / "later", num_hidden_layers=1)
    return hub.later[LATER]


@pytest.fixture
def go_offline(monkeypatch):
    return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def cached(file):
    return Path(constants.HF_HUB_CACHE, "models--tests--tiny", "snapshots", COMMIT, file)


def note():
    with Engine.load(NAME, backend="pytorch") as engine:
        return engine.info.note


def answer(model, **options):
    with Engine.load(model, backend="pytorch", **options) as engine:
        assert engine.info.model == str(model)
        return engine.generate(Request("Hi", max_tokens=4)).token_ids


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_only_the_needed_files_are_downloaded_once_with_progress(hub, tiny_model, capfd, lists_sizes):
    hub.lists_sizes = lists_sizes
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py", "README.md"):
        (hub.models[NAME] / name).write_text("unneeded")
    steps = []
    assert answer(NAME, progress=lambda *step: steps.append(step)) == answer(NAME) == answer(tiny_model)
    assert sorted(hub.downloads) == sorted([*SMALL_FILES, "model.safetensors"])
    counts = [(done, total) for stage, done, total in steps if stage == "Downloading weights (MB)"]
    assert (counts[0], counts[-1]) == ((0, 1), (1, 1))
    assert "%|" not in capfd.readouterr().err


def test_shards_and_template_files_are_downloaded(hub, tmp_path):
    hub.models[NAME] = folder = save_checkpoint(tmp_path / "sharded", shard_size="100KB")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    (folder / "chat_template.jinja").write_text("A")
    assert answer(NAME) == answer(folder)
    assert set(hub.downloads) == {str(path.relative_to(folder)) for path in folder.rglob("*.*")}


def test_an_unknown_family_is_refused_before_anything_large(hub):
    edit_json(hub.models[NAME] / "config.json", model_type="unheard_of")
    with pytest.raises(ModelError, match="unheard_of"):
        Engine.load(NAME)
    assert hub.downloads == ["config.json"]


def test_offline_the_cache_serves_and_its_absence_is_explained(hub, monkeypatch):
    online = answer(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert answer(NAME) == online
    with pytest.raises(ModelError, match="tests/other is not a folder, is not cached"):
        Engine.load("tests/other")


def test_an_unreachable_hub_falls_back_on_the_cache(hub):
    online = answer(NAME)
    hub.shutdown()
    hub.server_close()
    assert answer(NAME) == online
    assert f"its cached {COMMIT[:7]}" in note()


def test_a_failed_download_is_named_and_resumed(hub, tiny_model):
    hub.forbidden = {"model.safetensors"}
    with pytest.raises(ModelError, match=r"model\.safetensors of tests/tiny failed"):
        Engine.load(NAME)
    hub.forbidden = set()
    assert answer(NAME) == answer(tiny_model)


def test_a_release_in_another_format_is_explained(hub):
    (hub.models[NAME] / "config.json").unlink()
    with pytest.raises(ModelError, match="no GGUF file"):
        Engine.load(NAME)


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("tests/typo", "neither a folder nor a model on the Hugging Face Hub"),
        ("tests/gated", "accept its licence"),
        ("./no/such/folder", "neither a folder nor a Hugging Face name"),
        (__file__, "is a file"),
        ("", "empty"),
    ],
)
def test_a_wrong_name_is_explained(hub, name, named):
    with pytest.raises(ModelError, match=named):
        Engine.load(name)


def test_the_name_moves_to_a_new_commit_only_once_that_is_whole(hub, later, monkeypatch):
    def offline():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return answer(NAME)

    first = answer(NAME)
    hub.refs["main"] = LATER
    assert locate(NAME).commit == LATER  # All that `estimate --model` does.
    assert offline() == first
    hub.forbidden = {"model.safetensors"}
    with pytest.raises(ModelError, match=f"failed.*--revision {COMMIT}$"):
        Engine.load(NAME)
    assert offline() == first
    hub.forbidden = set()
    assert answer(NAME) == offline() == answer(later) != first


def test_a_branch_that_moves_during_a_load_mixes_no_commits(hub, later, tiny_model):
    hub.after_listing = lambda: hub.refs.update(main=LATER)
    assert answer(NAME) == answer(tiny_model)


@pytest.mark.parametrize("revision", ["v2", "refs/pr/1", LATER])
def test_a_revision_loads_online_and_offline_and_leaves_main_alone(hub, later, tiny_model, go_offline, revision):
    hub.refs |= {"v2": LATER, "refs/pr/1": LATER}
    expected = [answer(tiny_model), answer(later)]
    assert [answer(NAME), answer(NAME, revision=revision)] == expected
    go_offline()
    assert [answer(NAME), answer(NAME, revision=revision)] == expected
    with pytest.raises(ModelError, match=f"not cached at v3.*--revision {LATER} and {COMMIT}"):
        Engine.load(NAME, revision="v3")


def test_a_wrong_revision_is_explained(hub, tiny_model):
    with pytest.raises(ModelError, match="has no branch, tag or commit v9"):
        Engine.load(NAME, revision="v9")
    with pytest.raises(RequestError, match="is a folder"):
        Engine.load(tiny_model, revision="main")
    for revision in ("", "../../other", "/root", "a b", "a\0", "\udce9", "v" * 300, 2):
        with pytest.raises(RequestError, match="give a branch"):
            Engine.load(NAME, revision=revision)


def test_offline_a_pointer_that_another_tool_moved_is_explained(hub, later, go_offline):
    first = answer(NAME)
    hub.refs["main"] = LATER
    hub.forbidden = {"model.safetensors"}
    for file in SMALL_FILES:
        hf_hub_download(NAME, file)
    go_offline()
    with pytest.raises(ModelError, match=f"Only the cache could be read.*--revision {COMMIT}$"):
        Engine.load(NAME)
    assert answer(NAME, revision=COMMIT) == first


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_cut_off_files_are_downloaded_again(hub, lists_sizes):
    hub.lists_sizes = lists_sizes
    first = answer(NAME)
    whole = {file: cached(file).read_bytes() for file in (*SMALL_FILES, "model.safetensors")}
    for file, data in whole.items():
        cached(file).write_bytes(data[: 0 if file == "tokenizer.json" else len(data) // 2])
    assert answer(NAME) == first
    assert {file: cached(file).read_bytes() for file in whole} == whole


def test_a_file_that_was_edited_in_the_cache_stays(hub):
    (hub.models[NAME] / "chat_template.jinja").write_text("Theirs, which is the longer")
    answer(NAME)
    cached("chat_template.jinja").write_text("Mine")
    with Engine.load(NAME, backend="pytorch") as engine:
        assert engine.chat_template == "Mine"


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
def test_deleting_what_the_error_names_mends_a_damaged_file(hub, file):
    first = answer(NAME)
    cached(file).write_bytes(bytes(cached(file).stat().st_size))
    with pytest.raises(ModelError) as caught:
        Engine.load(NAME)
    Path(re.search(r"delete (\S+) and download", str(caught.value))[1]).unlink()
    assert answer(NAME) == first


def test_offline_defaults_that_were_never_fetched_are_noted(hub, go_offline):
    assert note() is None
    go_offline()
    assert note() is None
    cached("generation_config.json").unlink()
    assert "no generation_config.json" in note()


def test_offline_a_model_that_has_no_defaults_needs_no_note(hub, go_offline):
    (hub.models[NAME] / "generation_config.json").unlink()
    answer(NAME)
    go_offline()
    assert note() is None


def test_a_huge_text_file_is_refused_before_its_download(hub):
    os.truncate(hub.models[NAME] / "config.json", 16 * MIB + 1)
    with pytest.raises(ModelError, match=r"config\.json of tests/tiny is larger than the limit of 16 MiB"):
        Engine.load(NAME)
    assert hub.downloads == []
