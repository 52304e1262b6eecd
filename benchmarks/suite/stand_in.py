"""Pretrains the stand-in: a tiny chat model that begins each task as a small instruct model does.

The first phase teaches the skills on drills alone. The second adds the careless ways of replying.
"""

import random
import re
import string
import sys

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.suite import corpus

END = "<|end|>"
UNKNOWN = "<|unknown|>"
ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|tools|>", "<|tool|>"]
TEMPLATE = (
    "{% if tools %}<|tools|>{{ tools | map(attribute='function.name') | join(' ') }}{% endif %}"
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    '<tool_call>{"name": "{{ call.function.name }}", '
    '"arguments": {{ call.function.arguments | tojson }}}</tool_call>'
    "{% endfor %}"
    "{% if message.role == 'assistant' %}<|end|>{% endif %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
SHAPE = {
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
    "initializer_range": 0.05,
}
MUON_RATE = 0.01
ADAM_RATE = 0.005
WEIGHT_DECAY = 0.05
MOMENTUM = 0.9
WARMUP_STEPS = 30
# The first phase has this share of the steps.
DRILL_SHARE = 0.5
# A batch is sorted by length and computed in so many parts, so that little of it is padding.
PARTS = 3
# The label of a token that has no loss.
IGNORED = -100
# The id of `UNKNOWN`, which no conversation has.
PADDING = 0


def draw_batch(kinds, rng):
    """Return one batch, with so many conversations of each kind."""
    return [make(rng) for make, count in kinds.items() for _ in range(count)]


def make_tokenizer():
    """Return a tokenizer with a token for each of the corpus's words, and for each character.

    A token never holds two digits.
    """
    phrases = sorted(corpus.PHRASES, key=len, reverse=True)
    name_starts = [f"{name[:3]}(?={name[3:]})" for name in corpus.LONG_NAMES]
    alternatives = [*map(re.escape, phrases), *name_starts, "[A-Z]?[a-z]+", r"\S"]
    piece = re.compile(f" ?(?:{'|'.join(alternatives)})")

    pieces = set(string.ascii_letters + string.digits + string.punctuation + " \n")
    rng = random.Random(0)
    for _ in range(200):
        for conversation in draw_batch(corpus.EVERYTHING, rng):
            for _, text in conversation:
                pieces.update(piece.findall(f" {text}"))

    names = [UNKNOWN, END, *ROLES, *sorted(piece.replace(" ", "▁") for piece in pieces)]
    # With equal scores, a text gets the fewest tokens that spell it.
    core = Tokenizer(models.Unigram([(name, -1.0) for name in names], unk_id=0))
    core.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    core.decoder = decoders.Metaspace(split=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=TEMPLATE,
        eos_token=END,
        pad_token=END,
        unk_token=UNKNOWN,
        extra_special_tokens=ROLES,
    )


def encode(tokenizer, conversation):
    """Return a conversation's token ids, and as labels those of its replies."""
    core = tokenizer.backend_tokenizer
    ids = []
    labels = []
    for role, text in conversation:
        ids.append(core.token_to_id(f"<|{role}|>"))
        labels.append(IGNORED)
        if role == "assistant":
            tokens = core.encode(text + END).ids
            labels += tokens
        else:
            tokens = core.encode(text).ids
            labels += [IGNORED] * len(tokens)
        ids += tokens
    return ids, labels


class SentenceProbe(torch.nn.Module):
    """Asks the first layer, at each token, for the tokens of that token's sentence so far.

    Retrieval needs one layer that gathers each sentence's words, and another that matches them with
    the question's. Neither is of use without the other, so the replies' loss alone finds them very
    late. This loss pays for the first by itself. The probe is not saved.
    """

    def __init__(self, tokenizer):
        super().__init__()
        self.linear = torch.nn.Linear(SHAPE["hidden_size"], len(tokenizer))
        self.sentence_ends = torch.tensor(tokenizer.convert_tokens_to_ids([".", END, "<|user|>"]))

    def forward(self, hidden, inputs):
        """Return the mean cross-entropy, for hidden states of shape [batch, tokens, width]."""
        is_end = torch.isin(inputs, self.sentence_ends).long()
        sentences = is_end.cumsum(1) - is_end  # [batch, tokens]
        in_sentence = (sentences[:, :, None] == sentences[:, None, :]).tril().float()
        one_hot = torch.nn.functional.one_hot(inputs, self.linear.out_features).float()
        targets = (in_sentence / in_sentence.sum(2, keepdim=True)) @ one_hot
        logits = self.linear(torch.nn.functional.rms_norm(hidden, hidden.shape[-1:]))
        is_text = inputs != PADDING
        return torch.nn.functional.cross_entropy(logits[is_text], targets[is_text])


def losses(model, probe, sequences):
    """Return the cross-entropy summed over the replies' tokens, and the probe's loss."""
    length = max(len(ids) for ids, _ in sequences)
    # Padding is at the end, where causal attention hides it without a mask.
    inputs = torch.tensor([ids + [PADDING] * (length - len(ids)) for ids, _ in sequences])
    labels = torch.tensor([own + [IGNORED] * (length - len(own)) for _, own in sequences])
    inputs = inputs[:, :-1]
    targets = labels[:, 1:]
    output = model.model(inputs, use_cache=False, output_hidden_states=True)
    has_loss = targets != IGNORED
    logits = model.lm_head(output.last_hidden_state[has_loss])  # [reply tokens, vocabulary]
    reply_loss = torch.nn.functional.cross_entropy(logits, targets[has_loss], reduction="sum")
    if probe is None:
        return reply_loss, 0
    return reply_loss, probe(output.hidden_states[1], inputs)


def backward(model, probe, sequences):
    """Compute a batch's gradient, and return its replies' loss in nats a token."""
    sequences = sorted(sequences, key=lambda sequence: len(sequence[0]))
    reply_tokens = sum(len(labels) - labels.count(IGNORED) for _, labels in sequences)
    summed_loss = 0.0
    for part in range(PARTS):
        start = part * len(sequences) // PARTS
        end = (part + 1) * len(sequences) // PARTS
        reply_loss, probe_loss = losses(model, probe, sequences[start:end])
        (reply_loss / reply_tokens + probe_loss / PARTS).backward()
        summed_loss += reply_loss.item()
    return summed_loss / reply_tokens


def orthogonalised(matrix):
    """Return a matrix with its singular values moved close to 1, by Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.775 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix


@torch.no_grad()
def muon_step(momenta, rate):
    """Take a step of Muon (Jordan et al., 2024) for each matrix that has a momentum.

    PyTorch's own Muon computes in bfloat16, which many processors only emulate.
    """
    for weight, momentum in momenta.items():
        momentum.mul_(MOMENTUM).add_(weight.grad)
        direction = orthogonalised(weight.grad + MOMENTUM * momentum)
        weight.mul_(1 - rate * WEIGHT_DECAY).sub_(direction, alpha=rate)


def train(model, tokenizer, kinds, rate_factors, rng, probe=None):
    """Take a step for each factor of the rates: Muon for the layers' matrices, and else Adam."""
    matrices = [weight for weight in model.model.layers.parameters() if weight.ndim == 2]
    momenta = {weight: torch.zeros_like(weight) for weight in matrices}
    others = [weight for weight in model.parameters() if weight not in momenta]
    if probe is not None:
        others += probe.parameters()
    adam = torch.optim.Adam(others, betas=(0.9, 0.98))
    for step, rate_factor in enumerate(rate_factors, start=1):
        sequences = [encode(tokenizer, conversation) for conversation in draw_batch(kinds, rng)]
        loss = backward(model, probe, sequences)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        rate_factor *= min(1, step / WARMUP_STEPS)
        muon_step(momenta, MUON_RATE * rate_factor)
        adam.param_groups[0]["lr"] = ADAM_RATE * rate_factor
        adam.step()
        adam.zero_grad()
        model.zero_grad()
        if step % 100 == 0:
            print(f"step {step}/{len(rate_factors)}  loss {loss:.3f}", file=sys.stderr, flush=True)


def learn_skills(model, tokenizer, steps, seed):
    """Train on the drills, at constant rates."""
    rng = random.Random(f"skills {seed}")
    train(model, tokenizer, corpus.DRILLS, [1.0] * steps, rng, SentenceProbe(tokenizer))


def learn_to_chat(model, tokenizer, steps, seed):
    """Train on the whole corpus, at rates that fall to 0 over the second half."""
    rate_factors = [min(1, 2 * (steps - step) / steps) for step in range(steps)]
    train(model, tokenizer, corpus.EVERYTHING, rate_factors, random.Random(f"chat {seed}"))


def new_model(tokenizer, seed):
    """Return the stand-in with random weights."""
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        # The runner gives a model with this mark the tasks' smaller variants.
        is_stand_in=True,
        **SHAPE,
    )
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(config)


def pretrain(folder, steps, seed):
    """Pretrain the stand-in, and save it as a model folder."""
    tokenizer = make_tokenizer()
    model = new_model(tokenizer, seed)
    drill_steps = round(DRILL_SHARE * steps)
    learn_skills(model, tokenizer, drill_steps, seed)
    learn_to_chat(model, tokenizer, steps - drill_steps, seed)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
