"""What one destination still lacks of one stream: its facts and blocks, until they are taken."""

from collections.abc import Callable
from itertools import islice

from rankwatch.client.agent.ledger import Account, Share
from rankwatch.client.agent.spool import Block
from rankwatch.protocol.batch import MAX_BATCH_BLOCKS, MAX_BATCH_EVENTS
from rankwatch.protocol.facts import Fact, Group
from rankwatch.protocol.names import parse_ranks
from rankwatch.protocol.vocabulary import MAX_WORLD_SIZE

_MAX_FACTS_A_BATCH = 500
_MAX_MEMBERS_A_BATCH = 2 * MAX_WORLD_SIZE

FactKey = tuple[type, str]


class Outbox:
    def __init__(self) -> None:
        self.accounts: dict[int, Account] = {}  # by rank
        self.facts: dict[FactKey, Fact] = {}
        self.blocks: dict[int, Block] = {}  # by number, oldest first
        self.has_news = True  # a state that is newer than the last one taken
        self.attempt = 0  # as the server numbers them
        self.was_acknowledged = False
        self.seen_off: set[int] = set()  # the ranks whose last words it has

    @property
    def is_empty(self) -> bool:
        return not (self.has_news or self.facts or self.blocks)

    @property
    def delivered(self) -> int:
        return sum(account.delivered for account in self.accounts.values())

    @property
    def last_posted(self) -> int:
        """Blocks up to this number may have been stored, even if no answer came."""
        return max(account.last_posted for account in self.accounts.values())

    def expect(self, block: Block) -> None:
        shares = self._shares(block)
        if any(account.lacks(share) for account, share in shares):
            self.blocks[block.number] = block
            for account, share in shares:
                account.expect(share)

    def note_posted(self, block: Block) -> None:
        for account, _ in self._shares(block):
            account.last_posted = max(account.last_posted, block.number)

    def settle(self, block: Block, outcome: Callable[[Account, Share], None]) -> None:
        if self.blocks.pop(block.number, None) is not None:
            for account, share in self._shares(block):
                outcome(account, share)

    def forget(self, facts: list[Fact]) -> None:
        for fact in facts:
            if self.facts.get((type(fact), fact.key)) is fact:
                del self.facts[type(fact), fact.key]

    def next_facts(self) -> list[Fact]:
        facts: list[Fact] = []
        members = 0
        for fact in islice(self.facts.values(), _MAX_FACTS_A_BATCH):
            if isinstance(fact, Group):
                members += sum(map(len, parse_ranks(fact.members)))
            if members > _MAX_MEMBERS_A_BATCH:
                break
            facts.append(fact)
        return facts

    def next_blocks(self, limit_bytes: int) -> list[Block]:
        """The oldest that fit, and at least one."""
        blocks: list[Block] = []
        size_bytes = events = 0
        for block in islice(self.blocks.values(), MAX_BATCH_BLOCKS):
            size_bytes += block.size_bytes
            events += block.events
            if blocks and (size_bytes > limit_bytes or events > MAX_BATCH_EVENTS):
                break
            blocks.append(block)
        return blocks

    def _shares(self, block: Block) -> list[tuple[Account, Share]]:
        accounts = self.accounts
        return [(accounts[each.rank], each) for each in block.shares if each.rank in accounts]
