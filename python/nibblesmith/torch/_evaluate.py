"""What a language model has lost."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..calibration import Batch

# Positions whose distributions are held at once.
_CHUNK = 256


@dataclass(frozen=True)
class Evaluation:
    """Means over all tokens that were predicted."""

    perplexity: float
    original_perplexity: float
    kl_divergence: float
    """From the original's distribution to the model's, in nats."""
    top_token_agreement: float
    """The share of positions at which both find the same token most likely."""
    tokens: int


@torch.no_grad()
def evaluate(model: nn.Module, original: nn.Module, batches: Iterable[Batch]) -> Evaluation:
    """Compares two causal language models, which may be on different devices.

    A batch is `[sequences, length]` token ids, or keyword arguments with `input_ids` and perhaps an
    `attention_mask`. Each token but a sequence's first is predicted from those before it.
    """
    if model is original:
        raise ValueError("the two models are one; `quantize_` works in place, so give it a copy")
    modes = [(module, module.training) for it in (model, original) for module in it.modules()]
    sums, tokens = torch.zeros(4, dtype=torch.float64, device="cpu"), 0
    try:
        model.eval()
        original.eval()
        for batch in batches:
            ids = batch["input_ids"] if isinstance(batch, Mapping) else batch
            if ids.ndim != 2:
                raise ValueError(
                    f"a batch has the shape [sequences, length], not {list(ids.shape)}"
                )
            mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
            mask = torch.ones_like(ids) if mask is None else mask
            ours, theirs = _logits(model, batch), _logits(original, batch)
            if ours.shape != theirs.shape:
                shapes = f"{list(ours.shape)} and {list(theirs.shape)}"
                raise ValueError(f"the models give logits of the shapes {shapes}")
            for places in (mask[:, :-1].bool() & mask[:, 1:].bool()).nonzero().cpu().split(_CHUNK):
                row, column = places.unbind(1)
                sums += _compare(ours[row, column], theirs[row, column], ids[row, column + 1])
                tokens += len(places)
    finally:
        for module, mode in modes:
            module.training = mode
    if tokens == 0:
        raise ValueError("there is no token to predict; a sequence needs at least two")
    means = sums / tokens
    perplexity, original_perplexity = means[:2].exp().tolist()
    return Evaluation(perplexity, original_perplexity, float(means[2]), float(means[3]), tokens)


def _logits(model: nn.Module, batch: Batch) -> Tensor:
    device = next(model.parameters()).device
    if isinstance(batch, Mapping):
        moved = {key: it.to(device) if isinstance(it, Tensor) else it for key, it in batch.items()}
        output = model(**moved)
    else:
        output = model(batch.to(device))
    logits: Tensor = getattr(output, "logits", output)
    return logits


def _compare(ours: Tensor, theirs: Tensor, labels: Tensor) -> Tensor:
    """The sums of both losses, of the divergence, and of agreement."""
    ours, theirs = ours.float().log_softmax(1), theirs.to(ours.device).float().log_softmax(1)
    labels, likelihoods = labels.to(ours.device, torch.int64)[:, None], theirs.exp()
    terms = [
        -ours.gather(1, labels),
        -theirs.gather(1, labels),
        torch.where(likelihoods > 0, likelihoods * (theirs - ours), 0).sum(1),
        ours.argmax(1) == theirs.argmax(1),
    ]
    return torch.stack([term.cpu().double().sum() for term in terms])
