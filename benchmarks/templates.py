"""Train a tiny model with each chat template in a folder, and check that it ends its turn.

The model is a base model: its files declare only an end-of-text token. It is taught three replies
with `sft`, and must then give each of them and stop, in Treadle and in plain transformers. One line
of JSON is printed for each template.
"""

import argparse
import contextlib
import io
import json
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import tokenizers
import torch
import transformers

import treadle

START = "<|start_of_text|>"
END = "<|end_of_text|>"
# A template's file comes without its tokenizer, so whatever looks like a marker is made a token.
MARKER = re.compile(
    r"""
      \]~!?b[\[\]] | \[e~\[     # MiniMax: ]~b] and [e~[
    | <[^<>\s{}"'%]{1,40}>      # <|im_start|>
    | \[/?[A-Z_]{3,30}\]        # [INST]
    | \[gMASK\]
    """,
    re.VERBOSE,
)
MAX_TOKENS = 40


def chat_message(role, content):
    return {"role": role, "content": content}


class Sample(NamedTuple):
    """A prompt, and the reply that the model is to learn for it."""

    prompt: list
    answer: str
    thoughts: str = ""

    @property
    def messages(self):
        reply = self.answer
        if self.thoughts:
            reply = f"<think>\n{self.thoughts}\n</think>\n\n{self.answer}"
        return [*self.prompt, chat_message("assistant", reply)]

    @property
    def variables(self):
        """Some templates leave room for thoughts only when they are told to."""
        if not self.thoughts:
            return {}
        return {"enable_thinking": True, "thinking": True}


SAMPLES = [
    Sample([chat_message("user", "Which colour?")], "teal"),
    Sample([chat_message("user", "What sum?")], "twelve", "Seven and five."),
    Sample(
        [
            chat_message("user", "Which colour?"),
            chat_message("assistant", "teal"),
            chat_message("user", "Another one?"),
        ],
        "amber",
    ),
]


def new_tokenizer(template, texts=(), markers=()):
    """Train byte-level BPE on the template's texts, so that a long system prompt has few tokens."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=[START, END, *sorted(set(markers) - {START, END})],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([MARKER.sub("\n", text) for text in texts], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, bos_token=START, eos_token=END
    )


def render(tokenizer, messages, **options):
    """Apply the template as its users would. It may want a field for thoughts, or parts."""
    with_field = [message | {"reasoning_content": ""} for message in messages]
    for spelling in (messages, with_field):
        with contextlib.suppress(Exception):
            text = tokenizer.apply_chat_template(spelling, tokenize=False, **options)
            if messages[0]["content"] in text:
                return text
    in_parts = [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        for message in messages
    ]
    return tokenizer.apply_chat_template(in_parts, tokenize=False, **options)


def tokenizer_for(template):
    bare = new_tokenizer(template)
    texts = []
    for sample in SAMPLES:
        texts += [message["content"] for message in sample.messages]
    for sample in SAMPLES:
        # If this fails, Treadle later says why it refuses the template.
        with contextlib.suppress(Exception):
            texts.append(
                render(bare, sample.prompt, add_generation_prompt=True, **sample.variables)
            )
            texts.append(render(bare, sample.messages))
    return new_tokenizer(template, texts, MARKER.findall("\n".join([template, *texts])))


def save_base_model(template, folder):
    tokenizer = tokenizer_for(template)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=4,
        max_position_embeddings=8192,
        initializer_range=0.1,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def faults_in_transformers(model_path):
    """Generate with nothing but what the model's folder says."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_path)
    faults = []
    for sample in SAMPLES:
        text = render(tokenizer, sample.prompt, add_generation_prompt=True, **sample.variables)
        prompt = tokenizer(text, add_special_tokens=False, return_tensors="pt")
        output = model.generate(**prompt, max_new_tokens=MAX_TOKENS, do_sample=False)
        tokens = output[0, prompt["input_ids"].shape[1] :]
        visible = tokenizer.decode(tokens, skip_special_tokens=True)
        if (
            len(tokens) == MAX_TOKENS
            or visible.count(sample.answer) != 1
            or sample.thoughts not in visible
        ):
            faults.append(f"transformers: {tokenizer.decode(tokens)!r}")
    return faults


def faults_in_treadle(model_path):
    """Check that the reward `exact` finds the answer, whatever thoughts and tags precede it."""
    rows = [
        {"prompt": sample.prompt, "answer": sample.answer, "chat_template_kwargs": sample.variables}
        for sample in SAMPLES
    ]
    faults = []
    replies = []

    def stopped(completion, truncated):
        replies.append(completion)
        if truncated:
            faults.append(f"Treadle did not stop: {completion!r}")
        return 0.0

    result = treadle.evaluate(
        model_path,
        data=rows,
        reward=["exact", stopped],
        temperature=0,
        max_tokens=MAX_TOKENS,
        inline=True,
    )
    if result["reward"] != 1:
        faults.append(f"Treadle: exact is {result['reward']:.2f} for {replies}")
    return faults


def try_template(template, folder, settings):
    save_base_model(template, folder / "base")
    try:
        run = treadle.train(
            model=str(folder / "base"),
            data=[
                {"messages": sample.messages, "chat_template_kwargs": sample.variables}
                for sample in SAMPLES
            ],
            algorithm="sft",
            holdout=0,
            prompts_per_step=len(SAMPLES),
            dtype="float32",
            out=str(folder / "run"),
            **settings,
        )
    except (treadle.UserError, treadle.RunFailed) as error:
        return {"result": "refused", "why": str(error)}
    faults = faults_in_transformers(run.model_path) + faults_in_treadle(run.model_path)
    if faults:
        return {"result": "wrong", "why": faults}
    return {"result": "stops"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with *.jinja files, at any depth")
    parser.add_argument(
        "--only", default="", help="a regular expression for the files' paths within the folder"
    )
    parser.add_argument("--lora-rank", type=int, default=0)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--lr", type=float, default=1e-2)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    settings = {"lora_rank": arguments.lora_rank, "steps": arguments.steps, "lr": arguments.lr}

    counts = Counter()
    for path in sorted(arguments.folder.rglob("*.jinja")):
        name = path.relative_to(arguments.folder).as_posix()
        if not re.search(arguments.only, name):
            continue
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
            outcome = try_template(path.read_text("utf-8"), Path(folder), settings)
        counts[outcome["result"]] += 1
        print(json.dumps({"template": name} | outcome, ensure_ascii=False), flush=True)
    print(json.dumps({"templates": counts.total(), **counts}))


if __name__ == "__main__":
    main()
