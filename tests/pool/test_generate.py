"""`generate` with one name per prompt gives each prompt the text that PEFT gives it alone."""

import pytest
import torch

from tests.pool.models import names_of, pooled, save_adapters, tiny, tokens, with_peft

pytestmark = pytest.mark.filterwarnings("ignore:::peft")

ALL = dict(target_modules="all-linear")
ADAPTERS = {
    "llama": [
        ALL,
        dict(target_modules=["embed_tokens", "v_proj"], use_dora=True, modules_to_save=["lm_head"]),
    ],
    "gpt2": [ALL, dict(target_modules=["wpe", "c_proj", "lm_head"], bias="all")],
    "qwen3_moe": [ALL, {}],
    "t5": [ALL, dict(target_modules=["embed_tokens", "v", "lm_head"], use_dora=True)],
}
GREEDY, BEAMS, STATIC = {}, dict(num_beams=3, num_return_sequences=2), dict(cache_implementation="static")
# One candidate makes sampling repeatable.
SAMPLES = dict(do_sample=True, top_k=1, num_return_sequences=2)


@pytest.mark.parametrize(
    ("family", "ways"),
    [
        ("llama", [GREEDY, BEAMS, SAMPLES, STATIC, dict(use_cache=False)]),
        ("gpt2", [BEAMS, STATIC]),
        ("qwen3_moe", [BEAMS]),
        ("t5", [GREEDY, BEAMS]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_padded_prompts(tmp_path, family, ways):
    base = tiny(family)
    base.generation_config.decoder_start_token_id = 0
    adapters = save_adapters(base, tmp_path, *ADAPTERS[family])
    model, pool = pooled(base, adapters)
    folders = [adapters[0], None, adapters[1]]
    references = [with_peft(base, folder) for folder in folders]
    mask = torch.arange(5) >= torch.tensor([[2], [0], [1]])
    mask = mask.flip(1) if base.config.is_encoder_decoder else mask
    ids = tokens(3).clamp(min=1) * mask
    for way in ways:
        options = dict(way, max_new_tokens=3, return_dict_in_generate=True, output_logits=True)
        with pool.use(names_of(folders)):
            mixed = model.generate(input_ids=ids, attention_mask=mask.long(), **options)
        for row, reference in enumerate(references):
            alone = reference.generate(input_ids=ids[row, mask[row]][None], **options)
            assert torch.equal(mixed.sequences.chunk(3)[row][:, -3:], alone.sequences[:, -3:]), (way, row)
            torch.testing.assert_close(mixed.logits[-1].chunk(3)[row], alone.logits[-1], atol=1e-4, rtol=0)
