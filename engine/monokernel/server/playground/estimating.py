"""The calculator, for the page. A visitor names a shape or sends a config's text, and never a path or an address."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastapi.responses import Response

from ...backends.ngram.proposer import MAX_STEP_TOKENS
from ...errors import ModelError, RequestError
from ...estimate import report
from ...estimate.calculator import Calculator, Estimate
from ...estimate.measurements import read_rows
from ...estimate.subjects import NAMED, Subject, of_config, of_shape, of_spec
from ...gpus import CARDS, Card, find_card
from ...model.config import Config, parse_object
from ...model.quant_config import EXEMPTING_KEYS
from ...options import ESTIMATE_CONTEXT, MOST_GPUS, WEIGHT_FORMATS
from ...runtime.internals import loaded_model
from ..api.core.encoding import JsonResponse
from .events import Event
from .forms import MOST_TOKENS, Form, number, text, without_flags

if TYPE_CHECKING:
    from ...runtime.engine import Engine

_CHARTED = ("B200", "MI300X", "H200", "H100", "A100", "RTX 5090", "RTX 4090", "RTX 3090")
_MOST_MODULES = 1024
_CALCULATOR = Calculator(read_rows())


class EstimateForm(Form):
    """With neither a shape nor a config, the model is the one that is loaded."""

    shape: str | None = text("Model", 100, None)
    config: str | None = text("config.json", 500_000, None)
    gpu: str = text("Card", 100)
    gpus: int = number("GPUs", 1, 1, MOST_GPUS, whole=True)
    weights: str | None = text("Weights", 100, None)
    context: int | None = number("Context", None, 1, MOST_TOKENS, whole=True)
    tokens_per_step: float = number("Tokens a step", 1, 1, MAX_STEP_TOKENS)


def choices() -> Event:
    return {
        "models": [{"name": name, "runs": not subject.obstacle} for name, subject in NAMED.items()],
        "cards": [{"name": card.name, "kernel": _CALCULATOR.kernel_on(card)} for card in CARDS],
        "measured_card": _CALCULATOR.measured_cards[0],
        "weights": WEIGHT_FORMATS,
        "context": ESTIMATE_CONTEXT,
        "most_gpus": MOST_GPUS,
    }


def _pasted(config: str) -> Subject:
    try:
        values = parse_object(config.removeprefix("\ufeff"), Path("config.json"))
        if isinstance(settings := values.get("quantization_config"), dict):
            settings |= {key: _plain(settings[key]) for key in EXEMPTING_KEYS if isinstance(settings.get(key), list)}
        return of_config("The pasted model", Config(values))
    except ModelError as error:
        raise RequestError(without_flags(str(error))) from None


def _plain(modules: list[Any]) -> list[Any]:
    """A visitor's regular expressions are never run, so what they leave out counts as quantised."""
    return [name for name in modules if not str(name).startswith("re:")][:_MOST_MODULES]


def _subject(form: EstimateForm, engine: Callable[[], "Engine"]) -> Subject:
    if form.config is not None:
        return _pasted(form.config)
    if form.shape is not None:
        return of_shape(form.shape)
    name, loaded = engine().info.model, loaded_model(engine())
    if loaded.spec:
        return of_spec(name, loaded.spec)
    assert loaded.source, "transformers' models come from files"
    return of_config(name, Config.read(loaded.source.folder / "config.json"))


def answer(form: EstimateForm, engine: Callable[[], "Engine"]) -> Response:
    return JsonResponse(_compare(form, engine))


def _compare(form: EstimateForm, engine: Callable[[], "Engine"]) -> Event:
    """The estimate, beside the same model on other cards, and the other models on the same card."""
    subject, card = _subject(form, engine), find_card(form.gpu)

    def estimate(subject: Subject, card: Card) -> Estimate:
        return _CALCULATOR.estimate(subject, card, form.gpus, form.weights, form.context, form.tokens_per_step)

    chosen = estimate(subject, card)
    by_card = [estimate(subject, other) for other in CARDS if other.name in _CHARTED or other == card]
    by_model = [chosen]
    for other in NAMED.values():
        if other.model != subject.model:
            with suppress(RequestError):  # It does not take this context.
                by_model.append(estimate(other, card))
    return {
        **_point(chosen),
        "title": report.title(chosen),
        "figures": [(name, without_flags(value)) for name, value in report.figures(chosen)],
        "notes": [without_flags(note) for note in chosen.notes],
        "not_run": {key: without_flags(reason) for key, reason in chosen.not_run.items()},
        "by_card": [{**_point(each), "name": each.gpu, "chosen": each == chosen} for each in by_card],
        "by_model": [{**_point(each), "name": each.model, "chosen": each is chosen} for each in by_model],
    }


def _point(estimate: Estimate) -> Event:
    return {**asdict(estimate), "marks": report.marks(estimate)}
