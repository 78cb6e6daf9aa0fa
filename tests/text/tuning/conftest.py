import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from upswing import text

WORDS = ["<end>", "a", "b", "c", "d", "user:", "bot:"]
CHAT = "{% for m in messages %}user: {{ m.content }} {% endfor %}{% if add_generation_prompt %}bot:{% endif %}"
SHARED = {"vocab_size": len(WORDS), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
WIDTHS = {"hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 24}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 32}
ARCHITECTURES = {
    "gpt2": {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32},
    "llama": WIDTHS | HEADS,
    "gemma2": WIDTHS | HEADS | {"head_dim": 8, "sliding_window": 3, "final_logit_softcapping": 2.0},
    "bloom": {"hidden_size": 16, "n_layer": 2, "n_head": 2},
    "opt": {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "ffn_dim": 8,
        "num_attention_heads": 2,
        "word_embed_proj_dim": 8,
    },
    "mamba": WIDTHS | {"state_size": 4},
}


@pytest.fixture(scope="session")
def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="d"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=CHAT)


@pytest.fixture(scope="session")
def make_lm():
    """Tiny random models, with weights large enough that the context matters."""

    def make(kind="gpt2", seed=0):
        config = transformers.AutoConfig.for_model(kind, **SHARED, **ARCHITECTURES[kind])
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            model = transformers.AutoModelForCausalLM.from_config(config)
            for weight in model.parameters():
                if weight.ndim > 1:
                    torch.nn.init.normal_(weight, std=0.15)
        return model.eval()

    return make


@pytest.fixture(scope="session")
def folder(make_lm, tokenizer, tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny")
    make_lm().save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture
def tune(folder):
    def run(reward, prompts=("a", "b c", "c a d"), model=folder, **options):
        usual = {"steps": 3, "batch_size": 3, "max_new_tokens": 5, "lr": 0.01, "precision": "float32", "seed": 0}
        return text.tune(model, prompts, reward, **usual | {"progress": False} | options)

    return run
