"""Which drafters run, and the largest tree that they may build. Each plan is compiled apart."""

from dataclasses import dataclass

from jaxedge.engine.settings import Settings
from jaxedge.errors import JaxedgeError
from jaxedge.model.config import Config

USUAL_TREE = (15, 2, 16)
USUAL_DRAFT_VOCAB = 32768  # for a vocabulary of more than twice this


@dataclass(frozen=True)
class Plan:
    head: bool
    lookup: bool
    steps: int  # the tree's depth
    topk: int  # a node's children from each drafter
    nodes: int  # the root included
    adaptive: bool  # whether a round drafts only as much as pays
    draft_vocab: int  # the tokens that the head chooses among, or 0 for all

    @classmethod
    def of(cls, settings: Settings, config: Config) -> "Plan | None":
        if settings.speculate == "off":
            return None
        if not config.mtp and (settings.speculate == "mtp" or settings.draft_vocab):
            option = "--speculate mtp, which --preset mlperf sets," if settings.speculate == "mtp" else "--draft-vocab"
            raise JaxedgeError(f"{option} needs an MTP head, and this model has none; --speculate lookup needs none")
        head = config.mtp and settings.speculate != "lookup"
        vocab = settings.draft_vocab
        if vocab is None:
            vocab = USUAL_DRAFT_VOCAB if config.vocab_size > 2 * USUAL_DRAFT_VOCAB else 0
        steps, topk, nodes = settings.tree or USUAL_TREE
        vocab = vocab if head and vocab < config.vocab_size else 0
        return cls(head, settings.speculate != "mtp", min(steps, nodes - 1), topk, nodes, settings.tree is None, vocab)

    def sizes(self, config: Config) -> tuple[int, ...]:
        """The numbers of rows that a round is compiled for. On a GPU a few rows cost what sixteen do."""
        if not self.adaptive:
            return (self.nodes,)
        return (1, self.nodes) if config.backend.name == "gpu" else (1, 4, self.nodes)
