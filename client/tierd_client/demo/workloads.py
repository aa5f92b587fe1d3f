"""The models that the demo trains, and its loop."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import xxhash

from tierd_client.demo.decoder import Decoder

PRETRAINED = "distilbert/distilgpt2"
BATCH, TOKENS = 2, 512
BUILT_IN = {"built-in-small": (768, 9, 32_000), "built-in-large": (1536, 4, 8192)}


def build(name: str) -> Any:
    """`small`, `small-random` (its shape, with no download), `llama-N` (N layers), or one of `BUILT_IN`."""
    if name in BUILT_IN:
        torch.manual_seed(0)
        return Decoder(*BUILT_IN[name])
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    if name == "small":
        return transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED).train()
    if name == "small-random":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=int(name.removeprefix("llama-")),
        num_attention_heads=32,
        num_key_value_heads=4,
        vocab_size=8192,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def make_optimizer(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def tokens_for(model: Any, batch_number: int, shape: Sequence[int]) -> torch.Tensor:
    generator = torch.Generator().manual_seed(batch_number)
    return torch.randint(model.config.vocab_size, tuple(shape), generator=generator)


def loss_of(model: Any, batch_number: int, shape: Sequence[int] = (BATCH, TOKENS)) -> torch.Tensor:
    tokens = tokens_for(model, batch_number, shape).to(model.device)
    loss: torch.Tensor = model(input_ids=tokens, labels=tokens).loss
    return loss


def timed_steps(step: Callable[[int], None], count: int) -> Iterator[float]:
    for number in range(count):
        start = time.perf_counter()
        step(number)
        yield time.perf_counter() - start


def weights_digest(model: torch.nn.Module) -> str:
    digest = xxhash.xxh3_128()
    for tensor in model.state_dict().values():
        for part in tensor.reshape(-1).split(1 << 20):
            digest.update(part.to("cpu", copy=True).view(torch.uint8).numpy().data)
    return digest.hexdigest()
