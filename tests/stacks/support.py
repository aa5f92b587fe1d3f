"""What the tests of frameworks share."""

import torch
import transformers

from tests.client.harness import bits

TOKENS = torch.randint(4, 256, (24, 16), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row.tolist(), "labels": row.tolist()} for row in TOKENS]


def llama(width=128, layers=2):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=4,
        vocab_size=256,
        attention_dropout=0.1,
    )
    return transformers.LlamaForCausalLM(config)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(number): number for number in range(256)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2"
    )


def weights(model):
    return bits(model.state_dict())


def assert_moved(job):
    stats = job.stats()
    assert stats["evicted_bytes"] > 0 and stats["fetched_bytes"] > 0 and stats["steps"] > 0
