"""The examples, on small models in local folders."""

import re
import runpy
import sys

import pytest
import transformers

from tests.client.harness import squeeze
from tests.stacks.support import llama, tokenizer
from tests.support import ROOT
from tierd_client import Job

pytestmark = [pytest.mark.usefixtures("one_device"), pytest.mark.slow("sim")]


@pytest.fixture
def run(folder, monkeypatch, capsys):
    opened = Job._open

    def run(name, *arguments):
        monkeypatch.setattr(Job, "_open", lambda job, *args: (opened(job, *args), squeeze(job)))
        monkeypatch.setattr(
            sys, "argv", [name, f"--model={folder}", "--memory=3GiB", "--steps=2", *arguments]
        )
        runpy.run_path(f"{ROOT}/examples/{name}.py")
        output = capsys.readouterr().out
        assert re.search(r"^steps +2, .*^fetched +[1-9]", output, re.MULTILINE | re.DOTALL), output
        return output

    monkeypatch.chdir(folder)
    return run


def test_the_examples_with_language_models(folder, run):
    llama().save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    assert "step 1: loss" in run("plain_loop")
    assert "tierd/peak_bytes" in run("trainer_lora") and (folder / "lora-output/adapter_config.json").exists()
    assert ["Resumed" in run("larger_than_memory") for _ in range(2)] == [False, True]


def test_the_example_with_a_vision_model(folder, run):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    run("lightning_vision")
