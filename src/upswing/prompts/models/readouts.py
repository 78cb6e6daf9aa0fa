"""Greedy decoding of one answer, apart from the network that supplies its logits."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from upswing.prompts.models.protocol import cut_at_stop


class Readout(Protocol):
    """`unread` holds the tokens that the network must read before the next choice; `answer` ends decoding."""

    unread: list[int]
    answer: str | None

    def choose(self, logits: Tensor) -> None: ...


class FreeText:
    """Takes the likeliest token until an end token, the stop text or the limit."""

    def __init__(self, decode: Callable[[list[int]], str], ends: Collection[int], stop: str, max_tokens: int) -> None:
        self._decode, self._ends, self._stop, self._max_tokens = decode, ends, stop, max_tokens
        self._tokens: list[int] = []
        self.unread: list[int] = []
        self.answer: str | None = None

    def choose(self, logits: Tensor) -> None:
        token = int(logits.argmax())
        ended = token in self._ends
        if not ended:
            self._tokens.append(token)
        self.unread = [token]
        text = self._decode(self._tokens)
        if ended or len(self._tokens) == self._max_tokens or (self._stop and self._stop in text.lstrip()):
            self.answer = cut_at_stop(text, self._stop)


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
        self.column = {token: column for column, token in enumerate(self.tokens)}
        self.depth = max(map(len, spellings.values()))


class OneLabel:
    """Takes the likeliest token that some label allows. Its logits are those of `tree.tokens`.

    Forced tokens are read together with the choice before them, and nothing is read once one label is left.
    """

    def __init__(self, tree: LabelTree) -> None:
        self._tree, self._branch = tree, tree.root
        self.unread: list[int] = []
        self.answer: str | None = None
        self._follow_forced()

    def choose(self, logits: Tensor) -> None:
        scores = logits.tolist()
        token = max(self._branch.children, key=lambda token: scores[self._tree.column[token]])
        self._branch, self.unread = self._branch.children[token], [token]
        self._follow_forced()

    def _follow_forced(self) -> None:
        while len(self._branch.labels) > 1 and len(self._branch.children) == 1:
            ((token, self._branch),) = self._branch.children.items()
            self.unread.append(token)
        if len(self._branch.labels) == 1:
            self.answer = self._branch.labels[0]
