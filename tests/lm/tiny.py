"""Tiny random models of any architecture, and tokenizers with the conventions of real ones."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from upswing.text.tuning.episodes import Episodes
from upswing.text.tuning.rows import Row

LETTERS = "abcdefghijklmnopqrst"
ROLES = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
WORDS = [*ROLES.values(), *LETTERS]
PAD, BOS, EOS = range(3)
SIZES = {
    16: "hidden_size d_model n_embd",
    24: "intermediate_size intermediate_size_mlp d_ff encoder_ffn_dim decoder_ffn_dim",
    2: "num_hidden_layers n_layer num_layers encoder_layers decoder_layers num_attention_heads n_head num_heads "
    "num_key_value_heads encoder_attention_heads decoder_attention_heads num_experts_per_tok",
    8: "head_dim d_kv",
    4: "num_local_experts state_size",
    64: "max_position_embeddings n_positions",
}


def settings(kind, **changes):
    """Whichever sizes the architecture has, made small."""
    stored = transformers.AutoConfig.for_model(kind).to_dict()
    sizes = {name: size for size, names in SIZES.items() for name in names.split() if name in stored}
    return sizes | {"vocab_size": len(WORDS), "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS} | changes


def model(kind, loader=None, **changes):
    """Its weights are large enough that every token and position matters."""
    config = transformers.AutoConfig.for_model(kind, **settings(kind, **changes))
    loader = loader or ("AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        made = getattr(transformers, loader).from_config(config)
        for weight in made.parameters():
            if weight.ndim > 1:
                torch.nn.init.normal_(weight, std=0.3)
    return made.eval()


def words(**options):
    """A token for each of `WORDS`."""
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **ROLES | options)


def pieces(frame="<s> $A", special=(), **options):
    """As SentencePiece does, it puts a space before a text and joins each space to the letter that follows."""
    vocabulary = [*ROLES.values(), "▁", "\n", *map(chr, range(33, 127)), *(f"▁{letter}" for letter in LETTERS), "\n\n"]
    merges = [*(("▁", letter) for letter in LETTERS), ("\n", "\n")]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(vocabulary)}, merges, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    backend.post_processor = processors.TemplateProcessing(frame, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **ROLES | options)
    tokenizer.add_tokens(list(special), special_tokens=True)
    return tokenizer


def parrot(tokenizer, reply):
    """A model that writes the tokens `reply`, which all differ, after any prompt that ends in none of them."""
    size, ids = len(tokenizer) + len(tokenizer) % 2, tokenizer.convert_tokens_to_ids(reply)
    made = model("llama", vocab_size=len(tokenizer), hidden_size=size, max_position_embeddings=256).requires_grad_(
        False
    )
    for weight in made.model.layers.parameters():
        weight.zero_()
    made.model.embed_tokens.weight.copy_(torch.eye(len(tokenizer), size))
    made.lm_head.weight.zero_()[ids[0]] = 5
    made.lm_head.weight[ids[1:], ids[:-1]] = 10
    return made.requires_grad_()


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return str(folder)


def spelt(ids):
    return " ".join(WORDS[token] for token in ids)


def episodes(prompts, texts):
    """One reply to each prompt, as a reward is shown them."""
    rows, messages = [Row(each, {}, "") for each in prompts], [[{"role": "assistant", "content": t}] for t in texts]
    return Episodes(rows, [], messages, texts, [], [False] * len(texts), torch.zeros(1, len(texts)), [])
