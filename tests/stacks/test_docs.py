"""The manual: its Python runs, its commands and files are accepted, and its links lead somewhere."""

import json
import re
import shlex
import subprocess
import sys
import urllib.request

import pytest
import torch.distributed as dist
import typer

from tests.stacks.support import TOKENS, llama
from tests.support import ROOT, tierd
from tierd import cli, configure

pytestmark = pytest.mark.on("cpu")
PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
GIVEN = """
import accelerate, lightning, torch, tierd_client
import torch.distributed.checkpoint as dcp
from peft import LoraConfig, get_peft_model
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

optimizer, loss_of, path = torch.optim.AdamW(model.parameters()), torch.nn.functional.mse_loss, "base"
dataset, batches = ([{"input_ids": x, "labels": x} for x in rows] for rows in (tokens, [tokens] * 2))
arguments = TrainingArguments("out", max_steps=1, use_cpu=True, report_to=[])
accelerator, rank, world_size, device = accelerate.Accelerator(cpu=True), 0, 1, torch.device("cpu")
"""


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


ELSEWHERE = ("getting-started", "gpu")


@pytest.mark.usefixtures("one_device")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page not in ELSEWHERE])
def test_the_python_of_a_page_runs(page, folder, monkeypatch):
    """A block that attaches starts from a new model. Any other goes on from the last."""
    monkeypatch.chdir(folder)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    names = None
    for block in blocks(page, "python"):
        if names is None or re.search(r"attach\(|Job\(|partition\(", block):
            model = llama(64, 1)
            model.config.use_cache = False
            model.save_pretrained("base")
            names = {"model": model, "tokens": TOKENS[:8]} | {
                n: v for n, v in (names or {}).items() if n == "TierdCallback"
            }
            exec(GIVEN, names)
        if "Distributed" in block or "Pipeline" in block:
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        if "parked" in block:
            exec("job = tierd_client.attach(model); other_engine, prompts = model, tokens[:1]", names)
        exec(
            re.sub(r'(memory=|, )"\d+GiB"', r'\1"6GiB"', block), names
        )  # The limit covers the whole test process.
    if dist.is_initialized():
        dist.destroy_process_group()


def test_the_first_job_streams_within_its_limit():
    (source,) = blocks("getting-started", "python")
    output = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, check=True).stdout
    assert re.search(r"^peak memory .* of 1,024 MiB$.*^fetched +[1-9]", output, re.MULTILINE | re.DOTALL)


def test_every_command_parses_and_every_route_answers(daemon):
    lines = [
        line
        for page in PAGES
        for block in blocks(page, "sh")
        for line in block.replace("\\\n", "").splitlines()
    ]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("tierd ")]
    for words in commands:
        command, words = typer.main.get_command(cli.app), [word for word in words[1:] if word != "&"]
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("tierd", words[: words.index(">")] if ">" in words else words)
    routes = [line.partition(":7531")[2] for line in lines if line.startswith("curl ")]
    for route in routes:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(daemon.url + route).close()
    assert len(commands) > 10 and routes


def test_the_files_are_read_as_shown(folder):
    (folder / "config.toml").write_text(*blocks("daemon", "toml"))
    assert len(configure.settings_of(configure.gather({}, folder / "config.toml")).drives) == 2
    graph, result = blocks("parallel", "json")
    (folder / "graph.json").write_text(graph)
    found = tierd("plan", "partition", folder / "graph.json", "--devices=2", "--memory=8GiB", "--json").stdout
    assert json.loads(found) == json.loads(result)


def test_every_link_leads_to_a_file_and_a_heading():
    for path in PAGES.values():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
            file = path.parent / target if target else path
            assert file.exists(), (path.name, target)
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert not anchor or anchor in slugs, (path.name, target, anchor)
