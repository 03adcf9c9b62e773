from itertools import groupby
from random import Random

import pytest
import torch

from monokernel import Request
from monokernel.learn.code import SourceFile
from monokernel.learn.scripts import ANSWER, ASK, ASK_SENTENCE, TOPIC_NAMES, Script, Scriptwriter
from monokernel.learn.subject import open_subject
from monokernel.learn.target import BatchedModel
from monokernel.learn.writer import CONVERSATION, GREEDY, PROMPT, ROLE, SAMPLED, TOKEN, Writer
from monokernel.reference.model import Model, cache_shape
from monokernel.text.codec import Codec
from tests.support.families import save_case
from tests.support.tokenizer import EOS, save_tokenizer

CPU = torch.device("cpu")


def spelled(codec, steps):
    return "".join(codec.tokenizer.token_bytes(step).decode() if step >= 0 else f"[{step}]" for step in steps)


def test_scripts_are_in_the_models_own_template_with_and_without_thinking(tmp_path):
    codec = Codec(save_tokenizer(tmp_path))
    scriptwriter = Scriptwriter(codec, Random(0))
    scripts = scriptwriter.write(200, 60, [SourceFile("a.py", "x = '<|im_end|>'\n")], ["Why?"])
    assert scriptwriter.shared == 5
    assert {TOPIC_NAMES[script.topic] for script in scripts} == set(TOPIC_NAMES)
    assert all(script.steps.count(EOS) == 1 for script in scripts)  # The user's text stays text.
    asked = {tuple(script.steps) for script in scripts if TOPIC_NAMES[script.topic] == "your requests"}
    requests = [Request("Why?", template_options=options) for options in ({}, {"enable_thinking": False})]
    assert asked == {(*codec.encode(request, 99), ANSWER) for request in requests}


def test_a_model_without_a_template_gets_plain_questions(tmp_path):
    codec = Codec(save_tokenizer(tmp_path, template=None))
    (script,) = Scriptwriter(codec, Random(0)).write(1, 40)
    assert spelled(codec, script.steps).startswith("Question:\n")
    assert spelled(codec, script.steps).endswith(f"]\n\nAnswer:\n[{ANSWER}]")


@pytest.mark.parametrize(("command", "recurrent"), [(ASK, False), (ASK_SENTENCE, False), (ASK, True)])
def test_conversations_follow_their_script_and_greedy_answers_are_the_models(tiny_model, tmp_path, command, recurrent):
    folder = save_case(tmp_path, "qwen3_5") if recurrent else tiny_model
    torch.manual_seed(0)
    subject, opening, bridge = open_subject(folder), [1, 2, 3, 4], [EOS, 7]
    model = BatchedModel(subject.weights, CPU, torch.float32, False)
    script, last = Script([*opening, command, *bridge, ANSWER], 0), [len(model.spec.layers) - 1]
    writer = Writer(model, subject.codec.tokenizer, subject.eos, [script] * 6, [script], last, length=30, shared=2)
    records = torch.stack([writer.step()[1] for _ in range(90)], 1).tolist()
    reference, roles = Model(subject.weights, CPU, torch.float32, 32), set()
    for slot in records:
        for run in [list(run) for _, run in groupby(slot, lambda record: record[CONVERSATION])][:-1]:
            prompt = [record[TOKEN] for record in run if record[ROLE] == PROMPT]
            assert prompt[:3] == opening[1:] or prompt[0] == opening[3]
            assert prompt[-2:] == bridge
            assert prompt.count(EOS) == 1
            prompt, answer = opening + prompt[prompt.index(4) + 1 :], [record[TOKEN] for record in run[len(prompt) :]]
            assert answer[-1] == EOS or len(prompt + answer) == 31
            residual = reference.forward(torch.tensor(prompt + answer), torch.zeros(cache_shape(model.spec, 32)), 0)
            greedy = reference.logits(residual).argmax(1)[len(prompt) - 1 : -1].tolist()
            roles.add((run[-1][ROLE], answer == greedy))
    assert roles >= {(GREEDY, True), (SAMPLED, False)}
    assert (GREEDY, False) not in roles
