"""Greedy decoding of answers, apart from the network that supplies their logits."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from upswing.lm.decoders import Decoder, PrefixDecoder, padded
from upswing.prompts.models.protocol import Reply, cut_at_stop


class AnswerSearch(Protocol):
    """Builds one answer from logits.

    `unread` holds the tokens that the network must read before the next choice; `answer` ends decoding.
    """

    unread: list[int]
    answer: Reply | None
    length: int  # Of the answer, in tokens.

    def choose(self, logits: Tensor) -> None: ...


@dataclass
class Row:
    """One prompt's tokens, of which the first `shared` also begin other prompts. Those are never all."""

    tokens: list[int]
    shared: int
    search: AnswerSearch


def decode_answers(decoder: Decoder, rows: Sequence[Row]) -> None:
    """Run `decoder` over a batch until every row has its answer. A row that has one leaves the batch."""
    searches = [row.search for row in rows]
    # With padding inside a row, forced tokens are read in one pass. Without it, the rows stay in step.
    takes_padding = isinstance(decoder, PrefixDecoder)
    prompts = [row.tokens for row in rows]
    if takes_padding:
        prompts = [row.tokens + row.search.unread for row in rows]
        for search in searches:
            search.unread = []
    logits, is_first = decoder.start(prompts, [row.shared for row in rows]), True
    while True:
        for search, own in zip(searches, logits, strict=True):
            if not search.unread:
                search.choose(own)
        going = [row for row, search in enumerate(searches) if search.answer is None]
        if not going:
            return
        if is_first or len(going) < len(searches):
            decoder.select(torch.tensor(going, device=logits.device))
        searches, is_first = [searches[row] for row in going], False
        width = max(len(search.unread) for search in searches) if takes_padding else 1
        logits = decoder.extend(padded([search.unread[:width] for search in searches], logits.device))[:, -1]
        for search in searches:
            del search.unread[:width]


@dataclass(frozen=True)
class GenerationRules:
    """The rules of a free answer. It ends at a token of `ends`, at the text `stop`, or at `max_tokens`.

    The tokens of `barred` are never written, and those of `barred_first` not at its start.
    """

    decode: Callable[[list[int]], str]
    max_tokens: int
    ends: Collection[int] = ()
    stop: str = ""
    barred: Sequence[int] = ()
    barred_first: Sequence[int] = ()


class FreeText:
    """Takes the likeliest token until an end token, the stop text or the limit."""

    def __init__(self, rules: GenerationRules) -> None:
        self._rules = rules
        self._tokens: list[int] = []
        self.unread: list[int] = []
        self.answer: Reply | None = None
        self.length = 0

    def choose(self, logits: Tensor) -> None:
        rules = self._rules
        if barred := [*rules.barred, *(() if self.length else rules.barred_first)]:
            logits = logits.index_fill(0, torch.tensor(barred, device=logits.device), -torch.inf)
        token = int(logits.argmax())
        ended = token in rules.ends
        if not ended:
            self._tokens.append(token)
        self.unread, self.length = [token], self.length + 1
        text = rules.decode(self._tokens)
        ended = ended or bool(rules.stop and rules.stop in text.lstrip())
        if ended or len(self._tokens) == rules.max_tokens:
            self.answer = Reply(cut_at_stop(text, rules.stop), ending="whole" if ended else "ran on")


@dataclass
class Branch:
    """The labels that begin with the same tokens, and where each next token leads."""

    labels: list[str] = field(default_factory=list)
    children: dict[int, "Branch"] = field(default_factory=dict)


class LabelTree:
    """The labels' tokens as a trie. Any of `ends` closes a label, which parts it from longer ones.

    `tokens` lists every token in it: the only ones whose logits are needed.
    """

    def __init__(self, spellings: Mapping[str, Sequence[int]], ends: Collection[int]) -> None:
        self.root = Branch(list(spellings))
        for label, spelling in spellings.items():
            branch = self.root
            for token in spelling:
                branch = branch.children.setdefault(token, Branch())
                branch.labels.append(label)
            for token in ends:
                branch.children.setdefault(token, Branch([label]))
        self.tokens = sorted({*ends, *(token for spelling in spellings.values() for token in spelling)})
        self.depth = max(map(len, spellings.values()))


class OneLabel:
    """Takes the likeliest token that some label allows.

    Forced tokens are read together with the choice before them, and nothing is read once one label is left.
    A label's odds are those of its tokens up to the first that was not taken, so they cost no further pass.
    """

    def __init__(self, tree: LabelTree) -> None:
        self._branch = tree.root
        self.unread: list[int] = []
        self.answer: Reply | None = None
        self.length = 0
        self._odds = dict.fromkeys(tree.root.labels, 0.0)
        self._follow_forced()

    def choose(self, logits: Tensor) -> None:
        children = self._branch.children
        scores = logits[list(children)].double().log_softmax(0).tolist()
        # Several tokens may end a label, and the likeliest comes last.
        ranked = sorted(zip(scores, children.values(), strict=True), key=lambda pair: pair[0])
        for label, score in {label: score for score, child in ranked for label in child.labels}.items():
            self._odds[label] += score
        token = list(children)[scores.index(max(scores))]
        self._branch, self.unread, self.length = children[token], [token], self.length + 1
        self._follow_forced()

    def _follow_forced(self) -> None:
        while len(self._branch.labels) > 1 and len(self._branch.children) == 1:
            ((token, self._branch),) = self._branch.children.items()
            self.unread.append(token)
            self.length += 1
        if len(self._branch.labels) == 1:
            self.answer = Reply(self._branch.labels[0], odds=self._odds)
