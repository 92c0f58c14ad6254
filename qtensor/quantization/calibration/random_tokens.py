"""Made-up token ids, which are enough to choose the smoothing: the outlier channels belong to the model."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from ...models.hf.model import is_pretrained
from ...models.probing import watch_calls
from .runner import ModelRunner

_SEQUENCES, _LENGTH = 4, 128
_POSITION_LIMITS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "max_decoder_position_embeddings")


def random_ids(model: Any, *, seed: int = 0) -> list[Tensor]:
    """Return seeded `[1, length]` sequences for a transformers model. No weight is read, so it may be on meta."""
    config = model.config.get_text_config()
    vocabulary = model.get_input_embeddings().weight.shape[0]
    vocabulary = min(vocabulary, getattr(config, "vocab_size", None) or vocabulary)
    # Padding is masked, and the placeholder of an image needs that image.
    settings = vars(model.config) | vars(config)
    special = [value for name, value in settings.items() if name.endswith(("_token_id", "_token_index"))]
    special = [token for value in special for token in (value if isinstance(value, list) else [value])]
    ordinary = sorted(set(range(vocabulary)).difference(special))
    sequences = _draw(torch.tensor(ordinary, device="cpu"), _length(model.config), seed)
    # A first token gets huge activations. The config does not say whether the tokenizer makes that a BOS token.
    bos = getattr(config, "bos_token_id", None)
    if isinstance(bos, int) and 0 <= bos < vocabulary:
        for sequence in sequences[::2]:
            sequence[0, 0] = bos
    return sequences


def random_runner(model: nn.Module, group: ProcessGroup | None = None) -> ModelRunner | None:
    """Return a runner of the model on random ids, or else of its outermost part that takes them, as CLIP's text tower.

    Every rank would draw the same ids, so one needs the others only if the model is sharded.
    """
    alone = group is None and not any(isinstance(each, DTensor) for each in model.parameters())
    for module, batches in random_candidates(model):
        if _runs(module, batches[0]):
            return ModelRunner(module, batches, group=group, alone=alone)
    return None


def random_candidates(model: nn.Module) -> Iterator[tuple[nn.Module, list[Any]]]:
    """Yield modules with batches that they may take, the best first. A transformers model is not run for this."""
    parts = list(_pretrained_parts(model))
    for part in parts:
        try:
            sequences = random_ids(part)
        except (AttributeError, NotImplementedError):  # it has no one embedding
            continue
        batches = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in sequences]
        if part.config.is_encoder_decoder:
            batches = [batch | {"decoder_input_ids": _decoder_ids(part, batch["input_ids"])} for batch in batches]
        if part is parts[0] and part is not model:  # a wrapper may have layers of its own
            yield model, batches
            yield model, sequences
        yield part, batches
    if not any(map(is_pretrained, model.modules())):
        yield from ((model, sequences) for sequences in _plain_sequences(model))


def _pretrained_parts(module: Any) -> Iterator[Any]:
    """The transformers models that take token ids, outermost first."""
    if is_pretrained(module):
        if module.main_input_name == "input_ids":
            yield module
        elif module.config.is_encoder_decoder:  # its decoder is driven by audio or an image, as Whisper's is
            return
    for child in module.children():
        yield from _pretrained_parts(child)


def _length(config: Any) -> int:
    """At most half of the positions, since some models' start at an offset, as RoBERTa's do after the padding id."""
    sides = [config.get_text_config(), *(getattr(config, side, None) for side in ("encoder", "decoder"))]
    limits = (getattr(side, name, None) for side in sides for name in _POSITION_LIMITS)
    length = _LENGTH
    if (
        getattr(config, "attention_type", None) == "block_sparse"
    ):  # less would switch BigBird to full attention for good
        length = max(length, (6 + 2 * config.num_random_blocks) * config.block_size)
    return min([length, *(limit // 2 for limit in limits if isinstance(limit, int) and limit > 1)])


def _decoder_ids(model: Any, ids: Tensor) -> Tensor:
    """The decoder may have a smaller vocabulary than the encoder."""
    config = model.config.get_text_config(decoder=True)
    return ids.flip(1) % (getattr(config, "decoder_vocab_size", None) or config.vocab_size)


def _plain_sequences(model: nn.Module) -> Iterator[list[Tensor]]:
    """Ever shorter sequences for a model with no config. One call shows which embeddings hold tokens, and positions."""
    probe = torch.tensor([[1, 0]], device="cpu")
    vocabularies, lengths = [], [_LENGTH]

    def note(embedding: nn.Embedding, args: Any, kwargs: Any) -> None:
        indices = (*args, *kwargs.values())[0].flatten().tolist()
        if indices == [1, 0]:
            vocabularies.append(embedding.num_embeddings)
        elif len(indices) == 2 and indices[1] == indices[0] + 1:
            lengths.append(embedding.num_embeddings - indices[0])

    embeddings = [(module, module) for module in model.modules() if isinstance(module, nn.Embedding)]
    with watch_calls(embeddings, note):
        takes_ids = bool(embeddings) and _runs(model, probe) and bool(vocabularies)
    length = min(lengths) if takes_ids else 0
    while length > 1:
        yield _draw(torch.arange(min(vocabularies), device="cpu"), length)
        length //= 2


def _draw(tokens: Tensor, length: int, seed: int = 0) -> list[Tensor]:
    generator = torch.Generator().manual_seed(seed)
    count = max(_SEQUENCES, _LENGTH // length)
    return list(tokens[torch.randint(len(tokens), (count, 1, length), generator=generator, device="cpu")])


def _runs(module: nn.Module, batch: Any) -> bool:
    try:
        ModelRunner(module, [batch], quiet=True).run("")
    except torch.OutOfMemoryError:
        raise
    except Exception:  # each model refuses an input in its own way
        return False
    return True
