"""A causal language model that writes completions and scores them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from upswing.base.errors import ConfigError
from upswing.lm.codec import Codec
from upswing.lm.decoders import PAD, PASS_TOKENS, PlainDecoder, PrefixCache, padded
from upswing.lm.packing import packs, read_packed, shared_length
from upswing.lm.trials import Decoders, looks_ahead
from upswing.text.head import GREEDY_BELOW, Head, draw
from upswing.text.tuning.weights import onednn_takes

PACKED_TOKENS = 288


class Completions(NamedTuple):
    """N completions, on the CPU. Row n follows `prompts[owner[n]]`.

    `tokens`, `valid` and `log_prob` are `[T, N]`. An end token is the last valid one. A row that is `truncated [N]`
    has none: it was cut off, and the model never chose to stop.
    """

    prompts: Sequence[Sequence[int]]
    owner: Tensor
    tokens: Tensor
    valid: Tensor
    log_prob: Tensor
    truncated: Tensor

    @classmethod
    def of(cls, prompts: Sequence[Sequence[int]], replies: Sequence[Sequence[int]]) -> "Completions":
        """Replies that were given, not written. Their log-probabilities are not known."""
        tokens = padded(replies, torch.device("cpu"), side="right").T
        owner, valid = torch.arange(len(replies), device="cpu"), tokens != PAD
        return cls(prompts, owner, tokens.clamp(min=0), valid, valid * 0.0, ~valid[0])

    @classmethod
    def joined(cls, parts: Sequence["Completions"]) -> "Completions":
        """The rows of all `parts`, in turn."""
        starts, steps = accumulate((len(part.prompts) for part in parts), initial=0), max(len(p.tokens) for p in parts)
        owner = torch.cat([part.owner + start for part, start in zip(parts, starts, strict=False)])
        tokens, valid, log_prob = (
            torch.cat([pad(table, (0, 0, 0, steps - len(table))) for table in tables], dim=1)
            for tables in zip(*((part.tokens, part.valid, part.log_prob) for part in parts), strict=True)
        )
        prompts, truncated = [each for part in parts for each in part.prompts], [part.truncated for part in parts]
        return cls(prompts, owner, tokens, valid, log_prob, torch.cat(truncated))

    def spread(self, places: Sequence[int], size: int) -> "Completions":
        """These rows at `places` among `size`, of which the others have no token."""
        index = self.owner.new_tensor(places)
        tables = (each.new_zeros(*each.shape[:-1], size).index_copy_(-1, index, each) for each in self[1:])
        return Completions(self.prompts, *tables)

    def ids(self) -> list[list[int]]:
        """Each row's tokens, without the end."""
        lengths = self.valid.sum(0) - (~self.truncated).long()
        return [row[:length] for row, length in zip(self.tokens.T.tolist(), lengths.tolist(), strict=True)]


class PretrainedHead(Head):
    """For a layer that is too large for the processor's cache, and may be in bf16."""

    chunk_logits, min_chunk_rows = 2**23, 64

    def __init__(self, layer: nn.Linear | None) -> None:
        super().__init__(layer)
        self._mean_row = torch.empty(0) if layer is None else layer.weight.detach().mean(0)
        self._scratch = torch.empty(0, device="cpu")

    @torch.no_grad()
    def logits(self, features: Tensor) -> Tensor:
        """They hold until the next call. Fresh memory of their size would cost more to map than to fill."""
        if self.layer is None:
            return super().logits(features)
        # GPT-2's logits lie near -100, where bf16 counts in halves. So their mean goes before they are rounded.
        weight, offset = self.layer.weight, -(features * self._mean_row).sum(-1)
        if len(features) <= self.min_chunk_rows and weight.is_cpu and onednn_takes(weight.dtype):
            # oneDNN rearranges the second matrix of a product. With few rows, that had better be the small one.
            product = torch.ops.mkldnn._linear_pointwise(weight, features.contiguous(), offset, "none", [], "").T
        else:
            product = torch.addmm(offset[:, None], features, weight.T)
        if len(self._scratch) < product.numel():
            self._scratch = product.new_empty(product.numel(), dtype=torch.float32)
        logits = self._scratch[: product.numel()].view(product.shape).copy_(product)
        return logits if self.layer.bias is None else logits.add_(self.layer.bias)


class Sampler:
    """Draws completions from a causal `model`, scores them, and passes a loss on those scores back."""

    def __init__(self, model: Any, codec: Codec) -> None:
        if looks_ahead(model):
            raise ConfigError(
                f"{model.config.model_type} looks ahead in its text, as a masked model does, so it cannot write. "
                "Give a causal model."
            )
        self.model, self._codec, self._device = model, codec, model.device
        self._ends = torch.tensor(sorted(codec.ends(model.generation_config)), dtype=torch.int64, device="cpu")
        self._network, self._head = _split(model)
        # The weights may change between batches, so no prefix outlives its own.
        self._decoders, self._sharing = Decoders(self._network), Decoders(self._network, prefixes=PrefixCache(0))

    def texts(self, completions: Completions) -> list[str]:
        """A tokenizer may drop the space before a first word, so the prompt's last token is decoded with each."""
        texts = []
        for owner, ids in zip(completions.owner.tolist(), completions.ids(), strict=True):
            last = list(completions.prompts[owner][-1:])
            before, after = self._codec.decode(last), self._codec.decode(last + ids)
            fits = after.startswith(before)
            texts.append((after[len(before) :] if fits else self._codec.decode(ids)).removeprefix(self._codec.lead))
        return texts

    @torch.no_grad()
    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        count: int,
        length: int,
        temperature: float,
        rng: np.random.Generator,
        *,
        until_ended: float = 1.0,
    ) -> Completions:
        """`count` completions of each prompt, of up to `length` tokens, or until that share of them has ended.

        Equal prompts are read once, as is a beginning that all share. A row that ends leaves the batch.
        """
        places = {prompt: place for place, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        owner = torch.tensor([places[tuple(prompt)] for prompt in prompts], device="cpu").repeat_interleave(count)
        prompts, shared = list(places), shared_length(min(places)[:-1], max(places)[:-1])
        tokens, live = owner.new_zeros(length, len(owner)), torch.arange(len(owner), device="cpu")
        valid, log_prob = torch.zeros_like(tokens, dtype=torch.bool), torch.zeros_like(tokens, dtype=torch.float32)
        decoders = self._sharing if shared * (len(prompts) - 1) > 4 * PASS_TOKENS else self._decoders
        decoder = decoders.make(max(map(len, prompts)) + length)
        logits = self._head.logits(decoder.start(prompts, [shared] * len(prompts)))[owner.to(self._device)]
        decoder.select(owner.to(self._device))
        for time in range(length):
            token, log_prob[time, live] = _next_tokens(logits, temperature, rng)
            tokens[time, live], valid[time, live] = token, True
            going = (~torch.isin(token, self._ends)).nonzero()[:, 0]
            live = live[going]
            if time + 1 == length or len(live) <= (1 - until_ended) * len(owner):
                break
            if len(going) < len(token):
                decoder.select(going.to(self._device))
            logits = self._head.logits(decoder.extend(token[going, None].to(self._device))[:, 0])
        truncated = torch.zeros_like(valid[0]).index_fill_(0, live, True)
        return Completions(prompts, owner, tokens[: time + 1], valid[: time + 1], log_prob[: time + 1], truncated)

    @torch.no_grad()
    def log_prob(self, completions: Completions, temperature: float, *, at_once: int) -> Tensor:
        """`[T, N]`, and 0 where a token is not valid."""
        log_prob = torch.zeros_like(completions.log_prob)
        for features, places in self._features(completions, completions.valid[0], at_once):
            target = completions.tokens[places].to(self._device)
            log_prob[places] = self._head.log_prob(features, target, temperature).cpu()
        return log_prob

    def backward(
        self,
        completions: Completions,
        wanted: Tensor,
        loss: Callable[[tuple[Tensor, Tensor], Tensor], Tensor],
        temperature: float,
        *,
        at_once: int,
    ) -> None:
        """Add to the weights the gradient of `loss((time, row), log_prob)` over the tokens of the rows `wanted [N]`."""

        def loss_of_part(time: Tensor, row: Tensor, part: slice, log_prob: Tensor) -> Tensor:
            return loss((time[part], row[part]), log_prob.cpu())

        for features, (time, row) in self._features(completions, wanted, at_once):
            target = completions.tokens[time, row].to(self._device)
            self._head.backward(features, target, temperature, partial(loss_of_part, time, row))

    def _features(
        self, completions: Completions, wanted: Tensor, at_once: int
    ) -> Iterator[tuple[Tensor, tuple[Tensor, Tensor]]]:
        """A few rows at a time: the features `[M, F]` before each valid token, and its time and row."""
        vocabulary = self.model.config.get_text_config().vocab_size
        if self._network is self.model:  # Its features are whole logits.
            at_once = min(at_once, 2 * self._head.chunk_logits // vocabulary)
        longest = max(map(len, completions.prompts)) + len(completions.tokens)
        if longest <= self._decoders.packing_limit:
            yield from self._packed_features(completions, wanted, min(at_once, self._decoders.packing_limit))
            return
        shares_prompts = not isinstance(self._decoders.make(longest, gradients=True), PlainDecoder)
        for rows in _micro_batches(completions, wanted, at_once, shared=shares_prompts):
            used, owner = (each.to(self._device) for each in completions.owner[rows].unique(return_inverse=True))
            steps = int(completions.valid[:, rows].sum(0).max())
            decoder = self._decoders.make(longest, gradients=True)
            features = decoder.start([completions.prompts[index] for index in used.tolist()])[owner, None]
            if steps > 1:
                decoder.select(owner)
                later = decoder.extend(completions.tokens[: steps - 1, rows].T.to(self._device))
                features = torch.cat([features, later], dim=1)
            row, time = completions.valid[:steps, rows].T.nonzero(as_tuple=True)
            yield features[row.to(self._device), time.to(self._device)], (time, rows[row])

    def _packed_features(
        self, completions: Completions, wanted: Tensor, at_once: int
    ) -> Iterator[tuple[Tensor, tuple[Tensor, Tensor]]]:
        rows = wanted.nonzero()[:, 0]
        lengths = completions.valid[:, rows].sum(0).tolist()
        parts = zip(completions.owner[rows].tolist(), completions.tokens[:, rows].T.tolist(), lengths, strict=True)
        texts = [[*completions.prompts[owner], *tokens[: length - 1]] for owner, tokens, length in parts]
        # Attention costs the square of a pack's size, and each pack reads a shared beginning again.
        most = max(PACKED_TOKENS, 3 * max(map(len, texts), default=0)) if self._device.type == "cpu" else at_once
        for pack in packs(texts, min(most, at_once)):
            features, paths = read_packed(self._network, [texts[place] for place in pack])
            before = [node for place, path in zip(pack, paths, strict=True) for node in path[-lengths[place] :]]
            row, time = completions.valid[:, rows[pack]].T.nonzero(as_tuple=True)
            yield features[before], (time, rows[pack][row])


@torch.no_grad()
def _split(model: Any) -> tuple[nn.Module, Head]:
    """The body and the output layer apart, unless the model does more around that layer, such as capping logits."""
    body, layer = model.base_model, model.get_output_embeddings()
    if type(layer) is not nn.Linear or body is model:
        return model, PretrainedHead(None)
    tokens = torch.tensor([[1, 2, 2]], device=model.device)
    options = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False, "return_dict": True}
    # A cap leaves small logits as they are, so the layer's are replaced by large ones.
    large = torch.linspace(-1000, 1000, layer.out_features).to(layer.weight).expand(1, 3, -1)
    inputs: list[Tensor] = []

    def replace(_: nn.Module, arguments: tuple[Tensor, ...], __: Tensor) -> Tensor:
        inputs.append(arguments[0])
        return large.clone()

    with layer.register_forward_hook(replace):
        logits = model(**options)[0]
    if len(inputs) == 1 and torch.equal(logits.float(), large.float()):
        hidden = body(**options)[0]
        if hidden.dtype == layer.weight.dtype and torch.equal(hidden, inputs[0]):
            return body, PretrainedHead(layer)
    return model, PretrainedHead(None)


def _next_tokens(logits: Tensor, temperature: float, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """A token for each row and its log-probability, on the CPU."""
    if temperature < GREEDY_BELOW:
        return logits.argmax(-1).cpu(), logits.new_zeros(len(logits)).cpu()
    token = draw(logits, rng.random(len(logits)), temperature)
    return token.cpu(), (logits.gather(1, token[:, None])[:, 0] / logits.sum(1)).log().cpu()


def _micro_batches(completions: Completions, wanted: Tensor, at_once: int, *, shared: bool) -> Iterator[Tensor]:
    """The wanted rows, in runs that have about `at_once` tokens with their padding, or else one row."""
    lengths, owners = completions.valid.sum(0).tolist(), completions.owner.tolist()
    rows: list[int] = []
    for row in wanted.nonzero()[:, 0].tolist():
        more = [*rows, row]
        read = {owners[each] for each in more} if shared else [owners[each] for each in more]
        size = len(more) * max(lengths[each] for each in more)
        if rows and size + len(read) * max(len(completions.prompts[owner]) for owner in read) > at_once:
            yield torch.tensor(rows, device="cpu")
            more = [row]
        rows = more
    if rows:
        yield torch.tensor(rows, device="cpu")
