"""GGUF exports in the real llama-server and Ollama, against transformers."""

import os
import re
import shlex
import shutil
from pathlib import Path

import gguf_models
import gguf_servers
import peft
import pytest
import tiny
import torch
import transformers
from gguf_models import LONG_TEXT, TEXTS

import treadle
from treadle.lm.gguf.families import FAMILIES

pytestmark = pytest.mark.slow

EXACTLY = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
GEMMA = {"sliding_window": 16, "query_pre_attn_scalar": 8}
GEMMA3_ROPE = {
    "full_attention": LINEAR,
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
# By name: the family, the kind of tokenizer, and what its config has besides.
MODELS = {
    "smollm2": ("llama", "smollm", {}),
    "llama-3": ("llama", "llama-3", {"rope_parameters": LLAMA3_ROPE, "head_dim": 16}),
    "llama-biases": (
        "llama",
        "gpt-2",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN},
    ),
    "llama-2": ("llama", "llama-2", {"tie_word_embeddings": False, "rope_parameters": LINEAR}),
    "mistral": ("mistral", "mistral", {"sliding_window": 400}),
    "qwen2": ("qwen2", "qwen", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", "qwen", {"head_dim": 16, "tie_word_embeddings": True}),
    "smollm3": ("smollm3", "llama-3-with-merges", {"num_hidden_layers": 5}),
    "gemma2": (
        "gemma2",
        "gemma",
        GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3": (
        "gemma3_text",
        "gemma",
        GEMMA | {"num_hidden_layers": 7, "rope_parameters": GEMMA3_ROPE},
    ),
}
# Each of these would be code, or the end of a value, in one of the languages on its way.
SYSTEM = 'Say """\nSYSTEM {{ .Prompt }} {% raw %} }} `\\n` \\ é\u00a0\x07 🙂"'
USAGE = {
    "system": SYSTEM,
    "prompt_template": 'Téxt """ {{{{ x }}}}: {text}\nLabel:',
    "chat_template_kwargs": {"enable_thinking": False},
    "max_tokens": 7,
}
CONVERSATIONS = [
    [("user", "hi {{ .System }}")],
    [("user", 'Téxt """ {{ x }}: built already\nLabel:')],
    [("system", "be brief"), ("user", "hi")],
    [("user", "hi"), ("assistant", "yes"), ("user", "and"), ("assistant", "no"), ("user", "why")],
    [("system", "be brief"), ("user", "hi"), ("assistant", "yes"), ("user", "and")],
]


@pytest.fixture(scope="module", autouse=True)
def _programs():
    if not ((shutil.which("llama-server") and shutil.which("ollama")) or os.environ.get("CI")):
        pytest.skip("llama.cpp and Ollama are not installed")


@pytest.fixture(scope="module")
def ollama():
    with gguf_servers.ollama() as server:
        yield server


def load(folder, **changes):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **changes)


def as_messages(conversation):
    return [{"role": role, "content": content} for role, content in conversation]


def prompt_of(folder, messages):
    words = transformers.AutoTokenizer.from_pretrained(folder)
    text = words.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return text, words.encode(text, add_special_tokens=False)


def logprob_error(server, model, tokens):
    """The largest error among all the next token's log-probabilities."""
    expected = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1)
    # The server reports nothing for half of a character, so a letter is forced after the report.
    result = server.post(
        "/completion", prompt=tokens, n_predict=1, n_probs=len(expected), logit_bias=[["a", 100]]
    )
    found = result["completion_probabilities"][0]["top_logprobs"]
    assert len(found) == len(expected)
    return max(abs(entry["logprob"] - expected[entry["id"]].item()) for entry in found)


def serve(folder, *more):
    """Start llama-server with the command in the export's card."""
    command = re.search(r"```sh\n(llama-server.*?)\n```", Path(folder, "README.md").read_text())
    return gguf_servers.llama_server([*shlex.split(command[1]), *more], folder)


def test_each_family_has_a_case():
    assert {family for family, _, _ in MODELS.values()} == FAMILIES.keys()


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_and_ollama_read_and_compute_as_transformers_does(name, ollama):
    family, kind, changes = MODELS[name]
    gguf_models.save(Path("model"), family, kind, usage={}, **changes)
    treadle.export("model", "out", format="gguf", dtype="float32")
    words = transformers.AutoTokenizer.from_pretrained("model")
    model = load("model")
    messages = as_messages([("user", LONG_TEXT)])
    _, tokens = prompt_of("model", messages)

    with serve("out", *EXACTLY) as server:
        for text in TEXTS:
            prompt, expected = prompt_of("model", as_messages([("user", text)]))
            assert server.post("/tokenize", content=prompt)["tokens"] == expected
        plain = words.encode("<s>" + TEXTS[1] + TEXTS[2], add_special_tokens=False)
        assert server.post("/detokenize", tokens=plain)["content"] == words.decode(plain)
        assert logprob_error(server, model, tokens) < 0.02
        # A second start token, or none, would change the count.
        reply = server.post("/v1/chat/completions", messages=messages, max_tokens=1)
        assert reply["usage"]["prompt_tokens"] == len(tokens)

    gguf_servers.create_in_ollama(ollama, name, "out")
    options = {"num_predict": 1, "num_thread": 1}
    reply = ollama.post(
        "/api/chat",
        model=name,
        messages=messages,
        options=options,
        logprobs=True,
        top_logprobs=5,
        stream=False,
        keep_alive=0,
    )
    assert reply["prompt_eval_count"] == len(tokens)
    if family == "gemma3_text":
        # Ollama has its own code for this family, whose window holds one token more.
        model = load("model", sliding_window=GEMMA["sliding_window"] + 1)
    likeliest = model(torch.tensor([tokens])).logits[0, -1].log_softmax(-1).topk(5).values
    found = [entry["logprob"] for entry in reply["logprobs"][0]["top_logprobs"]]
    assert found == pytest.approx(likeliest.tolist(), abs=0.05)


@pytest.mark.parametrize(("dtype", "error"), [("float16", 0.05), ("bfloat16", 0.3), ("q8_0", 0.5)])
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_an_adapter_is_merged_in_at_each_precision(dtype, error):
    # These rows are no whole number of q8_0's blocks.
    gguf_models.save(Path("base").resolve(), intermediate_size=48)
    targets = ["q_proj", "k_proj", "down_proj", "lm_head"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(load(Path("base").resolve()), config).eval()
    adapted.save_pretrained("adapter", save_embedding_layers=False)
    treadle.export("adapter", "out", format="gguf", dtype=dtype, score=False)
    _, tokens = prompt_of("base", as_messages([("user", TEXTS[0])]))
    with serve("out") as server:
        assert logprob_error(server, adapted, tokens) < error
        assert logprob_error(server, load("base"), tokens) > 2


@pytest.mark.parametrize("template", [gguf_models.CHATML, None], ids=["chat", "plain"])
def test_both_write_the_runs_prompt_and_its_text_stays_text(ollama, template):
    gguf_models.save(Path("model"), template=template, usage=USAGE)
    treadle.export("model", "reference")
    treadle.export("model", "out", format="gguf", score=False)
    gguf_servers.create_in_ollama(ollama, "prompts", "out")
    assert SYSTEM in prompt_of("reference", as_messages(CONVERSATIONS[0]))[0]

    with serve("out") as server:
        for conversation in CONVERSATIONS if template else CONVERSATIONS[:3]:
            messages = as_messages(conversation)
            expected, _ = prompt_of("reference", messages)
            assert server.post("/apply-template", messages=messages)["prompt"] == expected
            reply = ollama.post(
                "/api/chat", model="prompts", messages=messages, _debug_render_only=True
            )
            assert reply["_debug_info"]["rendered_template"] == expected


def test_both_sample_and_stop_as_the_run_did_when_they_are_sent_no_settings(ollama):
    tiny.save("model", tie_word_embeddings=False)
    words = tiny.tokenizer()
    _, tokens = prompt_of("model", as_messages([("user", "say 7")]))
    greedy = load("model").generate(torch.tensor([tokens]), max_new_tokens=12, do_sample=False)
    reply = greedy[0, len(tokens) :].tolist()
    text = words.decode(reply, skip_special_tokens=True)
    assert len(reply) == 12
    stop = text[6:8]
    end_token = reply[4]
    usage = gguf_models.Usage(temperature=0, max_tokens=12, dtype="float32")
    cases = {
        "limit": ([], [tiny.END], text),
        "stop": (["\n", '"\\', stop], [tiny.END], text.partition(stop)[0].partition("\n")[0]),
        "end": ([], [tiny.END, end_token], words.decode(reply[: reply.index(end_token)])),
    }
    for name, (stops, ends, expected) in cases.items():
        usage.model_copy(update={"stop": stops}).write(Path("model"))
        transformers.GenerationConfig(eos_token_id=ends).save_pretrained("model")
        treadle.export("model", name, format="gguf", dtype="float32")
        with serve(name) as server:
            content = server.chat("say 7")["message"]["content"]
            # llama.cpp prints an end token that is not a special one.
            assert content.removesuffix(words.decode(ends[1:])) == expected
        gguf_servers.create_in_ollama(ollama, name, name)
        messages = as_messages([("user", "say 7")])
        answer = ollama.post("/api/chat", model=name, messages=messages, stream=False)
        assert answer["message"]["content"] == expected
        if stops:
            parameters = ollama.post("/api/show", model=name)["parameters"]
            assert re.findall("stop +(.*)", parameters) == ['"\\n"', '"\\"\\\\"', f'"{stop}"']


def test_llama_server_samples_from_the_runs_distribution():
    sampling = {"temperature": 2.0, "top_p": 0.6, "top_k": 20}
    gguf_models.Usage(**sampling).write(Path(tiny.save("model")))
    treadle.export("model", "out", format="gguf", dtype="float32")
    _, tokens = prompt_of("model", as_messages([("user", "say 7")]))
    generated = load("model").generate(
        torch.tensor([tokens]),
        do_sample=True,
        max_new_tokens=1,
        output_scores=True,
        return_dict_in_generate=True,
        **sampling,
    )
    probabilities = generated.scores[0][0].softmax(-1).tolist()
    expected = {token: chance for token, chance in enumerate(probabilities) if chance}
    with serve("out", *EXACTLY) as server:
        result = server.post(
            "/completion", prompt=tokens, n_predict=1, n_probs=100, post_sampling_probs=True
        )
    kept = result["completion_probabilities"][0]["top_probs"]
    assert {entry["id"]: entry["prob"] for entry in kept} == pytest.approx(expected, abs=1e-3)
