"""Answers with one of some labels, by the model's probability for each whole label.

The samples themselves take no step. Each branch of the labels' tree is scored by a request of its
own, a probe, which is made once the branch that it forks from has ended. It finds the prompt and
the tokens up to the fork in the prefix cache, so each node of the tree is computed once.
"""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fastgen._base import checks
from fastgen._scheduling.request import Request
from fastgen._text.labels import ROOT, Branch, LabelTree
from fastgen._text.outline import CLOSE, GAP, OPEN, Stage
from fastgen._text.vocabulary import Vocabulary
from fastgen.config import GenArgs
from fastgen.errors import RequestError

_NO_ROOM = "the reasoning leaves the choices no room in the context: shorten the prompt"
_NO_CHANCE = "the model gives every choice a probability of 0: change the choices"


class Reasoning:
    """Finds where the reasoning before a label ends. A grammar keeps it in its form until then."""

    _END = (CLOSE + GAP).encode()

    def __init__(self, vocabulary: Vocabulary, stage: Stage) -> None:
        self._vocabulary, self._stage = vocabulary, stage

    @staticmethod
    def settings(args: GenArgs) -> GenArgs:
        """For the grammar. Nearly any text stands in for the labels, so no thought is forced."""
        return replace(args, choices=None, regex=r"(?s: ?[^<\s].*)")

    def is_over(self, request: Request, token: int) -> bool:
        """Whether the `token` that was just sampled would begin the answer itself."""
        if self._stage == "before" and not request.delivered:
            return self._text([token])[:1] != OPEN.encode()[:1]
        start = max(request.prompt_length, len(request.tokens) - len(self._END))
        _, _, answer = self._text([*request.tokens[start:], token]).partition(self._END)
        return bool(answer)

    def _text(self, tokens: list[int]) -> bytes:
        names, bytes_of = self._vocabulary.control_names, self._vocabulary.bytes_of
        return b"".join(bytes_of(token) or names.get(token, "").encode() for token in tokens)


class Choice:
    """The labels' scores after one context, for the samples that share it.

    With `reasoning` there is one sample, which generates like any other until that is over.

    Attributes:
        probes: Those that have been made, and whose scores have not been read.
        shares: Each label's part of `mass`, once all scores are in.
        mass: The probability of all labels together.
    """

    def __init__(self, tree: LabelTree, longest: int, reasoning: Reasoning | None) -> None:
        """`longest` is the most tokens that the context may have, to leave the labels room."""
        self.tree, self._longest, self.reasoning = tree, longest, reasoning
        self.samples: list[Request] = []
        self.probes: dict[Request, Branch] = {}
        self.shares: dict[str, float] | None = None
        self.mass: float | None = None
        self._context: list[int] | None = None

    @property
    def abandoned(self) -> bool:
        return all(sample.finish_reason for sample in reversed(self.samples))

    def start(self, page_size: int) -> None:
        """Forgets any scores. After an interrupt, that leads to the same labels again."""
        self.samples[0].guide = None  # of its reasoning
        if self._context is None:
            self._context = list(self.samples[0].tokens)
        self.probes, self._branches = {}, [self.tree.trunk]
        # The scheduler names the trunk's pages in this list, and the others share the context's.
        self._digests: list[bytes] = []
        self._shared_pages = len(self._context) // page_size
        self._cached_tokens = 0
        self._top_logprobs: dict[int, dict[int, float]] = {}  # of what follows each node
        # Of each node's token: its logit, its log-probability, and that of the whole way to it.
        self._scores = np.zeros((3, len(self.tree.tokens)))
        self.error = _NO_ROOM if len(self._context) > self._longest else None

    def new_probes(self, most: int) -> list[Request]:
        """Of the branches that are ready. Each holds the whole context, so few are made at once."""
        assert self._context is not None
        made: list[Request] = []
        while self._branches and (len(made) < most or not self.probes):
            branch = self._branches.pop()
            probe = self.probe(branch, self._context)
            is_trunk = branch is self.tree.trunk
            probe.digests = self._digests if is_trunk else self._digests[: self._shared_pages]
            self.probes[probe] = branch
            made.append(probe)
        return made

    def probe(self, branch: Branch, context: list[int]) -> Request:
        """A request that scores the branch's own tokens, and reads the logits of all children."""
        sample, tree = self.samples[0], self.tree
        candidates = [list(tree.children[node]) for node in branch.nodes]
        tokens = [*context, *tree.path(branch.nodes[-1]), candidates[-1][0]]
        given = len(tokens) - len(branch.nodes)
        return Request(
            tokens,
            given,
            len(tokens),
            GenArgs(temperature=0.0, logprobs=sample.args.logprobs or 0),
            scoring=True,
            choice=self,
            candidates=candidates,
            forks=[given + place for place in branch.forks],
            salt=sample.salt,
            adapter=sample.adapter,
            lora_slot=sample.lora_slot,
            caller=sample.caller,
        )

    def read(self, probe: Request) -> None:
        """Takes the scores of a probe that has ended."""
        branch = self.probes.pop(probe)
        if probe.error:
            self.error = probe.error
            return
        if branch is self.tree.trunk:
            self._cached_tokens = probe.cached_tokens
        logits, logprobs, reached = self._scores
        for place, node in enumerate(branch.nodes):
            children = self.tree.children[node]
            nodes = list(children.values())
            logits[nodes] = probe.candidate_logits[place]
            # The sampler has normalised one child's logit, and the same amount comes off them all.
            scored = children[probe.tokens[probe.prompt_length + place]]
            logprobs[nodes] = logits[nodes] - logits[scored] + probe.logprobs[place]
            reached[nodes] = reached[node] + logprobs[nodes]
        self._top_logprobs.update(zip(branch.nodes, probe.top_logprobs, strict=False))
        self._branches += [fork for forks in branch.forks.values() for fork in forks]

    def finish(self) -> None:
        """Ends every sample, with its label or with the error."""
        unfinished = [sample for sample in self.samples if not sample.finish_reason]
        if not self.error:
            likelihoods = self.tree.likelihoods(self._scores[2])
            total = np.logaddexp.reduce(likelihoods)
            self.error = None if np.isfinite(total) else _NO_CHANCE
        if self.error:
            for sample in unfinished:
                sample.fail(self.error)
            return
        shares = np.exp(likelihoods - total).tolist()
        self.shares = dict(zip(self.tree.labels, shares, strict=True))
        self.mass = min(math.exp(total), 1.0)
        bounds = self._chances(likelihoods).cumsum()
        for sample in unfinished:
            point = (sample.key >> 11) * 2.0**-53 * bounds[-1]  # the key is a hash of 64 bits
            self._write(sample, self.tree.answers[bounds.searchsorted(point, "right")])

    def release(self) -> None:
        """Keeps only the shares, once the samples have ended."""
        self.samples, self.probes, self._branches, self._context = [], {}, [], None
        self._scores, self._top_logprobs = np.zeros((3, 0)), {}

    def _chances(self, likelihoods: NDArray[np.float64]) -> NDArray[np.float64]:
        """What a sample draws from: each label stands where a token would."""
        import torch  # a cluster's driver imports this module, and needs no torch

        from fastgen import sample_utils

        args = self.samples[0].args
        adjusted = likelihoods + self._adjustments(args)
        if adjusted.max() == -math.inf:  # as under a mask, a ban on everything gives way
            adjusted = likelihoods
        if args.temperature == 0:
            return (np.arange(len(adjusted)) == adjusted.argmax()).astype(np.float64)
        args = replace(args, top_k=min(args.top_k, len(adjusted)))
        return sample_utils.distribution(torch.from_numpy(adjusted), args).numpy()

    def _adjustments(self, args: GenArgs) -> NDArray[np.float64]:
        """What biases, penalties and `min_tokens` add to the logits of each label's tokens."""
        added = np.zeros(len(self.tree.labels))
        penalties = args.repetition_penalty, args.presence_penalty, args.frequency_penalty
        if not (args.logit_bias or args.min_tokens or penalties != (1, 0, 0)):
            return added
        assert self._context is not None
        seen, biases = set(self._context), args.logit_bias or {}
        thought = Counter(self._context[self.samples[0].prompt_length :])
        for label, nodes in enumerate(self.tree.answers):
            own = Counter[int]()
            for node in nodes:
                token, logit = self.tree.tokens[node], self._scores[0, node]
                count = thought[token] + own[token]
                if count or token in seen:
                    factor = args.repetition_penalty
                    added[label] += (logit / factor if logit > 0 else logit * factor) - logit
                added[label] -= args.frequency_penalty * count + args.presence_penalty * (count > 0)
                added[label] += biases.get(token, 0.0)
                own[token] += 1
            could_go_on = bool(self.tree.children[nodes[-1]])
            if could_go_on and thought.total() + len(nodes) < args.min_tokens:
                added[label] = -math.inf
        return added

    def _write(self, sample: Request, nodes: list[int]) -> None:
        if sample.cached_tokens < 0:
            is_first = sample is self.samples[0]
            sample.cached_tokens = self._cached_tokens if is_first else sample.prompt_length - 1
        written = len(sample.tokens) - len(self._context or ())  # before an interrupt
        for parent, node in list(zip([ROOT, *nodes], nodes, strict=False))[written:]:
            if sample.args.logprobs is not None:
                sample.logprobs.append(float(self._scores[1, node]))
                sample.top_logprobs.append(dict(self._top_logprobs.get(parent, {})))
            sample.deliver(self.tree.tokens[node], is_last=node == nodes[-1])
            if sample.finish_reason:
                break


def check_stop_ids(tree: LabelTree, stop_ids: frozenset[int]) -> None:
    for label, nodes in zip(tree.labels, tree.answers, strict=True) if stop_ids else ():
        if met := stop_ids.intersection(tree.tokens[node] for node in nodes):
            raise RequestError(
                f"the stop id {min(met)} would cut the choice {checks.brief(label)}: drop it"
            )
