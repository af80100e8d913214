"""`lora-ops generate`: prompts in one batch, each with its own adapter or none."""

import argparse
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

import lora_ops
from fake_impls import checks
from lora_ops.cli.flags import count
from lora_ops.pool.files import reading
from lora_ops.pool.peft import config


class _Prompt(NamedTuple):
    text: str
    adapter: str | None = None


class _AddPrompt(argparse.Action):
    def __call__(self, parser: Any, options: argparse.Namespace, values: Any, flag: Any = None) -> None:
        if len(values) > 2:
            raise argparse.ArgumentError(
                self, f"expected a text in quotes and at most one adapter, got {len(values)} values"
            )
        options.prompt = [*(options.prompt or ()), _Prompt(*values)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s --model MODEL --prompt TEXT [ADAPTER] [--prompt ...] [--max-new-tokens N] "
        "[--no-chat-template]"
    )
    parser.add_argument("--model", required=True, help="a causal language model: a folder or a hub id")
    parser.add_argument(
        "--prompt",
        required=True,
        nargs="+",
        action=_AddPrompt,
        metavar=("TEXT", "ADAPTER"),
        help="a prompt, then its adapter's folder or hub id if it has one; repeat it for each prompt",
    )
    parser.add_argument(
        "--max-new-tokens", type=count(), default=128, metavar="N", help="default: %(default)s"
    )
    parser.add_argument(
        "--no-chat-template", action="store_true", help="continue the text as it is, even with a chat model"
    )


def _highest_rank(adapters: Iterable[str]) -> int:
    """Reads the adapters' configs, for the `max_rank` that a pool needs to hold them."""
    highest = 1
    for adapter in adapters:
        saved = reading.read(adapter)
        ranks = config.parse(saved.fields, saved.config_name).rank
        highest = max(highest, ranks.default, *ranks.overrides)
    # Beyond the limit, the pool refuses the adapter and names its file.
    return min(highest, checks.MAX_RANK)


@contextmanager
def _reported(failure: str) -> Iterator[None]:
    """Turns any error into a one-line ValueError. The hub, file formats and models raise many types."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise ValueError("the GPU is out of memory; with CUDA_VISIBLE_DEVICES='' the CPU is used") from None
    except Exception as error:
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ValueError(f"{failure}: {reason}") from error


def _encode(tokenizer: Any, text: str, as_chat: bool) -> list[int]:
    if as_chat:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    # A template brings its own special tokens.
    tokens: list[int] = tokenizer(text, add_special_tokens=not as_chat)["input_ids"]
    if not tokens:
        raise ValueError(f"the tokenizer makes no tokens of {text!r}")
    return tokens


def _continue(model: Any, prompts: Sequence[list[int]], max_new_tokens: int) -> list[list[int]]:
    """Generates the greedy tokens that follow each prompt, up to its end token."""
    width = max(map(len, prompts))
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit is not None and 0 < limit < width + max_new_tokens:
        raise ValueError(
            f"a prompt of {width} tokens and --max-new-tokens {max_new_tokens} "
            f"exceed the model's {limit} positions"
        )
    ends = model.generation_config.eos_token_id
    ends = [ends] if isinstance(ends, int) else list(ends or ())
    # Padding is masked out or cut off, so the tokenizer needs no token for it.
    pad = ends[0] if ends else 0
    tokens = [[pad] * (width - len(ids)) + ids for ids in prompts]
    mask = [[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts]
    output = model.generate(
        input_ids=torch.tensor(tokens, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        max_new_tokens=max_new_tokens,
        pad_token_id=pad,
        do_sample=False,
        num_beams=1,
        num_return_sequences=1,
        return_dict_in_generate=False,
    )
    return [
        list(itertools.takewhile(lambda token: token not in ends, ids[width:])) for ids in output.tolist()
    ]


def _answers(options: argparse.Namespace) -> list[str]:
    """Loads the model and the adapters, and generates each prompt's answer in one batch."""
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError as error:
        raise ImportError(f"it needs transformers, from pip install 'lora-ops[hf]' ({error})") from None
    # The model loads last, so that a slip elsewhere shows at once.
    names = [prompt.adapter for prompt in options.prompt]
    adapters = [name for name in dict.fromkeys(names) if name is not None]
    max_rank = _highest_rank(adapters)
    with _reported(f"cannot load the tokenizer of {options.model}"):
        tokenizer = AutoTokenizer.from_pretrained(options.model, trust_remote_code=False)
    as_chat = bool(tokenizer.chat_template) and not options.no_chat_template
    with _reported(f"cannot encode the prompts for {options.model}"):
        prompts = [_encode(tokenizer, prompt.text, as_chat) for prompt in options.prompt]
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    with _reported(f"cannot load the weights of {options.model}"):
        model = AutoModelForCausalLM.from_pretrained(options.model, trust_remote_code=False, dtype=dtype)
        model = model.to(device)
    with _reported(f"cannot run {options.model}"):
        pool = lora_ops.attach(model, max(1, len(adapters)), max_rank)
        for adapter in adapters:
            pool.load(adapter, adapter)
        with pool.use(names):
            answers = _continue(model, prompts, options.max_new_tokens)
    return [tokenizer.decode(answer, skip_special_tokens=True) for answer in answers]


def run(options: argparse.Namespace) -> None:
    answers = _answers(options)
    blocks = [
        f"[{prompt.adapter or 'no adapter'}] {prompt.text}\n{answer}"
        for prompt, answer in zip(options.prompt, answers, strict=True)
    ]
    print(*blocks, sep="\n\n")
