"""Greedy decoding of one answer, apart from the network that supplies its logits."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from upswing.prompts.models.protocol import Reply, cut_at_stop


class Readout(Protocol):
    """`unread` holds the tokens that the network must read before the next choice; `answer` ends decoding."""

    unread: list[int]
    answer: Reply | None
    length: int  # Of the answer, in tokens.

    def choose(self, logits: Tensor) -> None: ...


class FreeText:
    """Takes the likeliest token until an end token, the stop text or the limit."""

    def __init__(self, decode: Callable[[list[int]], str], ends: Collection[int], stop: str, max_tokens: int) -> None:
        self._decode, self._ends, self._stop, self._max_tokens = decode, ends, stop, max_tokens
        self._tokens: list[int] = []
        self.unread: list[int] = []
        self.answer: Reply | None = None
        self.length = 0

    def choose(self, logits: Tensor) -> None:
        token = int(logits.argmax())
        ended = token in self._ends
        if not ended:
            self._tokens.append(token)
        self.unread, self.length = [token], self.length + 1
        text = self._decode(self._tokens)
        ended = ended or bool(self._stop and self._stop in text.lstrip())
        if ended or len(self._tokens) == self._max_tokens:
            self.answer = Reply(cut_at_stop(text, self._stop), ending="whole" if ended else "ran on")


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
    A label's odds are those of its tokens up to the first that was not taken, so they cost no further pass.
    """

    def __init__(self, tree: LabelTree) -> None:
        self._tree, self._branch = tree, tree.root
        self.unread: list[int] = []
        self.answer: Reply | None = None
        self.length = 0
        self._odds = dict.fromkeys(tree.root.labels, 0.0)
        self._follow_forced()

    def choose(self, logits: Tensor) -> None:
        children = self._branch.children
        scores = logits[[self._tree.column[token] for token in children]].double().log_softmax(0).tolist()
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
