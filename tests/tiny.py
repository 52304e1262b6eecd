"""Tiny models and a tokenizer, built from nothing, and stock-transformers references to compare with."""

import itertools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from treadle.config.recipe import AllLearnerSettings
from treadle.lm.engine.build import EngineLimits, build_local_engine
from treadle.lm.engine.requests import Request, Sampling, StopChecker
from treadle.lm.learner.build import build_learner
from treadle.lm.model.compute_paths import choose_paths
from treadle.lm.model.hardware import Hardware
from treadle.lm.model.loading import trainable
from treadle.lm.model.parity import Parity, check_parity
from treadle.lm.model.quantised.layers import quantisable, quantised_parameter
from treadle.lm.trajectory import Call, Trajectory
from treadle.runtime.groups import Group, Lease, Work
from treadle.runtime.weights import Weights

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
END = 1
PREFILL_TOKENS = 1024
LEASE_IDS = itertools.count()
LETTERS = [
    *"abcdefghijklmnopqrstuvwxyz0123456789:?.+",
    "Ġ",
    "Ċ",
]  # the last two are a space and a line break
VOCABULARY = 4 + len(LETTERS) + 1
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
}
TOKENS = {"bos_token_id": 0, "eos_token_id": END, "pad_token_id": None}
ARCHITECTURES = {
    "llama": ("llama", SIZES | {"tie_word_embeddings": True, "attention_dropout": 0.5}),
    "qwen3": ("qwen3", SIZES | {"tie_word_embeddings": False}),
    "gpt2": (
        "gpt2",
        {
            "vocab_size": VOCABULARY,
            "n_embd": 32,
            "n_layer": 2,
            "n_head": 4,
            "initializer_range": 0.2,
        },
    ),
    "gemma": (
        "gemma2",
        SIZES
        | {"sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    ),
    "experts": (
        "qwen3_moe",
        SIZES | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "hybrid": (
        "qwen3_5_text",
        SIZES
        | {
            "initializer_range": 0.1
        }  # with more, transformers' own two recurrences differ by about 1e-4
        | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
        | {
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
    "stock": ("bloom", SIZES),  # its attention cannot be replaced
}


def tokenizer(template=TEMPLATE):
    """One token a character, and `ab` as one more, so that the same text has two spellings."""
    names = ["<s>", "</s>", "<end>", "<unk>", *LETTERS, "ab"]
    core = Tokenizer(
        models.BPE(
            {name: index for index, name in enumerate(names)}, [("a", "b")], unk_token="<unk>"
        )
    )
    core.pre_tokenizer, core.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, extra_special_tokens=["<end>"], **special
    )


def byte_tokenizer(template=TEMPLATE, added=()):
    """One token a byte, so that it can spell anything."""
    names = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    core.pre_tokenizer, core.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, bos_token="<s>", eos_token="</s>"
    )
    made.add_tokens(list(added), special_tokens=True)
    return made


def model(architecture="llama", **changes):
    kind, sizes = ARCHITECTURES.get(architecture, (architecture, SIZES))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | TOKENS | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save(folder, architecture="llama", template=TEMPLATE, **changes):
    model(architecture, **changes).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def quantise_model(model, bits):
    """In memory, as loading would."""
    for module, name in quantisable(model):
        weights = getattr(module, name).bfloat16()
        setattr(module, name, quantised_parameter(module, name, weights, bits))


def stock_logprobs(stock, context, tokens, temperature=1.0):
    """The reference: one row through transformers, with nothing of Treadle's."""
    logits = stock(torch.tensor([context + tokens]), use_cache=False).logits[
        0, len(context) - 1 : -1
    ]
    return (logits.float() / temperature).log_softmax(-1)[torch.arange(len(tokens)), tokens]


def publish(source, step=0, dtype=torch.float32):
    weights = Weights(dtype)
    weights.publish(step, trainable(source))
    return weights.get()


def engine(
    source,
    *,
    dtype=torch.float32,
    tree=None,
    end_tokens=(END,),
    cache_tokens=10**5,
    prepacks=True,
    **options,
):
    if tree is None:
        parity = check_parity(source)
    else:
        parity = Parity(chunked_head=True, why_not_tree=None if tree else "the test says so")
    made = build_local_engine(
        source,
        choose_paths(source, parity, Hardware(source.device, dtype), prepacks=prepacks),
        stop_checker=StopChecker(end_tokens, tokenizer().decode),
        limits=EngineLimits(cache_tokens, max_running=128, prefill_tokens=PREFILL_TOKENS),
        **options,
    )
    made.load(publish(source, dtype=dtype))
    return made


def finish(engine, requests):
    generations = [engine.generate(request) for request in requests]
    while engine.busy:
        engine.step()
    return generations


def learner(
    source,
    *,
    dtype=torch.float32,
    pack_tokens=4096,
    activation_tokens=10**6,
    teacher=None,
    policy="",
    step_size=None,
    coarse_weights=False,
    moments_on_host=False,
    tensor_parallel=1,
    **settings,
):
    return build_learner(
        source,
        tokenizer(),
        AllLearnerSettings(**{"algorithm": "grpo", "lr": 1e-3} | settings),
        parity=check_parity(source),
        hardware=Hardware(source.device, dtype),
        total_steps=1000,
        max_tokens=40,
        teacher=teacher,
        policy=policy,
        step_size=step_size,
        coarse_weights=coarse_weights,
        moments_on_host=moments_on_host,
        tensor_parallel=tensor_parallel,
        pack_tokens=pack_tokens,
        activation_tokens=activation_tokens,
    )


def group(episodes):
    """From (reward, calls) pairs."""
    payload = [Trajectory(calls=calls, reward=reward) for reward, calls in episodes]
    return Group(Lease(next(LEASE_IDS), Work("train", 0, 0), 0, 0.0), 0, payload)


def update(learner, groups, step):
    """As the loop does: annotate the groups' episodes, and return the step's metrics."""
    result = learner.update(groups, step)
    for group in groups:
        if group.lease.id in result.annotations:
            result.annotations[group.lease.id].write_into(group.payload)
    return result.metrics


def call(context, tokens, logprobs, version=0, temperature=1.0):
    return Call(context, tokens, logprobs, [(0, version)], "finished", temperature=temperature)


def sampled_groups(engine, temperature, seed=0):
    """Two rows with a common prefix, four episodes each, with rewards that differ."""
    groups = []
    for context in ([0, 5, 6, 7, 8, 9, 10, 11], [0, 5, 6, 7, 20, 21]):
        requests = [
            Request(context, 12, f"{seed}/{member}", Sampling(temperature)) for member in range(4)
        ]
        done = finish(engine, requests)
        calls = [
            call(context, g.tokens, g.logprobs, engine.version.step, temperature) for g in done
        ]
        groups.append(group([(float(reward), [made]) for reward, made in enumerate(calls)]))
    return groups


SEEING_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}"
    "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
)


def save_seeing(folder):
    """SmolVLM's architecture. A wide image becomes several tiles of four tokens each."""
    words = byte_tokenizer(None, ["<image>", "<fake_token_around_image>", "<global-img>"])
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    images = transformers.Idefics3ImageProcessorPil(**sizes, do_image_splitting=False)
    processor = transformers.Idefics3Processor(
        images, words, image_seq_len=4, chat_template=SEEING_TEMPLATE
    )
    vision = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.Idefics3Config(
        text_config=SIZES
        | TOKENS
        | {"model_type": "llama", "vocab_size": len(words), "max_position_embeddings": 2048},
        vision_config=vision | {"image_size": 16, "patch_size": 4, "initializer_range": 0.2},
        image_token_id=words.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=END,
    )
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
