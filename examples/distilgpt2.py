"""Tunes distilgpt2 as an autocomplete for Python's reference manual, on two conflicting objectives.

It should predict the text well, and its suggestions should be long enough to be worth offering.
The likeliest tokens are short, so the objectives conflict. The second, a count, has no gradient.
"""

import argparse
import re
import time
from pydoc_data.topics import topics

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import szmod

MODEL_NAME = "distilbert/distilgpt2"
SEQUENCE_LENGTH, BATCH_SIZE, HELD_OUT_ROWS = 32, 3, 64
SUGGESTION_COUNT, MIN_TOKEN_LENGTH = 20, 5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()

torch.manual_seed(arguments.seed)
tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
model = AutoModelForCausalLM.from_pretrained(MODEL_NAME).eval()
token_texts = tokenizer.batch_decode(torch.arange(len(tokenizer)).unsqueeze(1))
is_short = torch.tensor([len(token.strip()) < MIN_TOKEN_LENGTH for token in token_texts])


def tokenize_paragraphs(paragraphs):
    prefixes = (tokenizer(paragraph).input_ids[:SEQUENCE_LENGTH] for paragraph in paragraphs)
    return torch.tensor([prefix for prefix in prefixes if len(prefix) == SEQUENCE_LENGTH])


# Topics repeat each other, so paragraphs are made unique before some are held out.
blocks = re.split(r"\n\s*\n", "\n\n".join(topics.values()))
rows = tokenize_paragraphs(block for block in blocks if block[:1].isupper()).unique(dim=0)
rows = rows[torch.randperm(len(rows))]
held_out, train = rows[:HELD_OUT_ROWS], rows[HELD_OUT_ROWS:]


def compute_objectives(batch):
    scores = model(batch[:, :-1]).logits.flatten(0, 1)
    suggested = scores.topk(SUGGESTION_COUNT).indices
    return functional.cross_entropy(scores, batch[:, 1:].flatten()), is_short[
        suggested
    ].float().mean()


@torch.no_grad()
def print_progress(step):
    loss, short_fraction = torch.tensor(
        [compute_objectives(batch) for batch in held_out.split(8)]
    ).mean(0)
    print(
        f"{step:>4} {time.perf_counter() - start_time:8.0f} {loss:14.4f} {short_fraction:18.1%}",
        flush=True,
    )


# A few hundred forward passes cannot tune 82 million parameters, so only the last block's layer
# norms are trained.
last_block = model.transformer.h[-1]
trained_parameters = [*last_block.ln_1.parameters(), *last_block.ln_2.parameters()]
optimizer = szmod.SZMOD(
    trained_parameters,
    lr=0.04,
    directions=szmod.Random(12),
    # Gradient noise increases the cross-entropy but not the count, so weight the former more.
    weighting=szmod.Balanced(0.01, initial=(3, 2)),
    # A count only changes if the step size is large enough to reorder some suggestions.
    smoothing=0.01,
)
scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, arguments.steps)

print("On held-out text\nstep  seconds  cross-entropy  short suggestions")
start_time = time.perf_counter()
print_progress(0)
for step in range(1, arguments.steps + 1):
    optimizer.step(compute_objectives, samples=(train[torch.randint(len(train), (BATCH_SIZE,))],))
    scheduler.step()
    if step % 15 == 0 or step == arguments.steps:
        print_progress(step)
print(f"{optimizer.nfev:,} forward passes; final weights {optimizer.weights.numpy().round(3)}")
