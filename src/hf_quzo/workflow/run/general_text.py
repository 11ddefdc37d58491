"""The loss on a little general text, which shows what tuning has cost a model that does not chat."""

from typing import Any

import torch

from hf_quzo.modeling.decoding import padded
from hf_quzo.modeling.log_probs import token_log_probs
from hf_quzo.tasks.scorers.encoding import Encoder

# Model-written, on subjects far apart.
PASSAGES = (
    "Rivers carry sand and clay down from the hills and drop them where the water slows. Over thousands of years this "
    "builds a wide, flat plain, and because the soil there is rich, many of the first towns were built beside rivers.",
    "To make the soup, fry an onion in a little oil until it is soft. Add the carrots and enough water to cover them, "
    "and let the pot simmer for twenty minutes. Season with salt and pepper, and serve it hot with bread.",
    "The train was late again, so Maria bought a coffee and sat down to wait. An old man asked her whether she knew "
    "the time. When she told him, he laughed and said that he had nowhere to be anyway.",
    "A function takes some values, does some work with them and returns a result. Giving each function one job makes "
    "a program easier to test, because a mistake can then be traced to a few lines of code.",
    "When prices rise faster than wages, people can afford less than before. A central bank may then raise interest "
    "rates, which makes borrowing more expensive and tends to slow spending across the economy.",
)


@torch.no_grad()
def general_loss(model: Any, encoder: Encoder) -> float | None:
    """Nats a token. None for a model that does not read text from left to right."""
    if encoder.family != "causal":
        return None
    longest = getattr(model.config, "max_position_embeddings", None)
    inputs = padded([encoder.tokenizer.encode(passage)[:longest] for passage in PASSAGES], model.device)
    rows, positions = inputs["attention_mask"][:, 1:].nonzero().T
    targets = inputs["input_ids"][rows, positions + 1]
    return -float(token_log_probs(model.eval(), inputs, rows, positions, targets).mean())
