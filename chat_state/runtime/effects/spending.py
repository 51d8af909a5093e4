"""Records a turn's requests to models, and holds them to the channel's budgets."""

from collections import Counter
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from django.utils.translation import gettext as _

from chat_state.exceptions import InvalidValue, OverBudget
from chat_state.runtime.effects.base import Context
from chat_state.runtime.effects.log import StepLog
from chat_state.runtime.events.message import Message
from chat_state.runtime.events.payload import Speaker
from chat_state.runtime.policy.budget import Budget, Dollars, nanodollars
from chat_state.runtime.setup import Setup
from chat_state.stores.arguments import check_count, check_key
from chat_state.stores.chat.usage import DAY, Receipt, Spender
from chat_state.stores.ids import digest, nonce
from chat_state.stores.records import UsageTotal

# How long a request's receipt lasts: through a lost connection, or until a rerun of its turn.
_FOR_A_RETRIED_WRITE, _FOR_A_RERUN = 600.0, 7 * DAY


class Tokens(NamedTuple):
    """The token counts of one request. The input includes cache reads and cache writes."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0


def price(model: str, tokens: Tokens) -> Decimal | None:
    """Return the cost of these tokens in dollars, or None if genai-prices does not know the model.

    ``model`` is a "provider:model", or a bare name.
    """
    import genai_prices  # noqa: PLC0415  # It takes 0.4 s, which a bot with no model is spared.

    provider, name = model.split(":", 1) if ":" in model else (None, model)
    usage = genai_prices.Usage(
        input_tokens=tokens.input_tokens,
        output_tokens=tokens.output_tokens,
        cache_read_tokens=tokens.cached_tokens,
        cache_write_tokens=tokens.cache_write_tokens,
    )
    try:
        return genai_prices.calc_price(usage, name, provider_id=provider).total_price
    except (LookupError, ValueError):  # The latter is for numbers that contradict each other.
        return None


class Spending:
    def __init__(self, context: Context) -> None:
        self._setup, self._log, self._speaker = context.setup, context.log, context.speaker
        scope = context.conversation.in_scope
        self._by = Spender(scope, context.log.tenant, context.speaker.user_id or "")
        self._seen: Counter[str] = Counter()

    def check(self, *models: str) -> None:
        """Raise ``OverBudget`` unless a request may be made, to any of these models."""
        if not (budgets := self._budgets()):
            return
        self.check_has_price(*models)
        today = partial(self._setup.storage.usage.today, self._by, [each.per for each in budgets])
        for budget, totals in zip(budgets, self._log.read(today), strict=True):
            if budget.is_spent_by(totals):
                reply = _("The limit for today has been reached. Please try again tomorrow.")
                raise OverBudget(f"{budget} is spent until midnight, UTC.", reply)

    def check_has_price(self, *models: str) -> None:
        is_needed = any(budget.cost is not None for budget in self._budgets())
        for model in models if is_needed else ():
            if price(model, Tokens()) is None:
                raise OverBudget(
                    f"The model {model!r} has no price, so a cost budget cannot hold it. Use a "
                    "budget of tokens, or upgrade genai-prices.",
                    _("Sorry, I cannot answer at the moment."),
                )

    def _budgets(self) -> list[Budget]:
        """Return the budgets that apply to this turn.

        People with no user id, or no tenant, share one budget. A turn that the site itself caused,
        with no user or tenant, is exempt from that budget.
        """
        is_person = bool(self._speaker.actor)
        applies = {"user": self._by.user_id or is_person, "tenant": self._by.tenant or is_person}
        return [each for each in self._setup.rules.budgets if applies.get(each.per, True)]

    def record(
        self,
        model: str,
        tokens: Tokens,
        *,
        cost: Dollars | None = None,
        is_estimate: bool = False,
        after_step: str | None = None,
    ) -> None:
        """Add a request's tokens and cost to the daily totals.

        ``after_step`` names one execution of a step. A rerun that replays it counts nothing.
        """
        dollars = price(check_key(model, "model"), tokens) if cost is None else cost
        lease, now = self._log.lease, self._now()
        request = UsageTotal("", "", "user", now - now % DAY, model)._replace(
            requests=1,
            estimated=int(is_estimate),
            unpriced=int(dollars is None),
            input_tokens=tokens.input_tokens,
            cached_tokens=tokens.cached_tokens,
            output_tokens=tokens.output_tokens,
            nanodollars=nanodollars(dollars or 0),
        )
        receipt = Receipt(nonce(40), _FOR_A_RETRIED_WRITE)
        if lease and after_step:
            same = digest(lease.turn.id, str(lease.turn.arrival), after_step, model, str(tokens))
            self._seen[same] += 1
            receipt = Receipt(digest(same, str(self._seen[same])), _FOR_A_RERUN)
        kept_for = self._setup.rules.usage_retention
        add = partial(
            self._setup.storage.usage.add, self._by, request, receipt, lease.turn if lease else None
        )
        self._log.read(partial(add, kept_for and kept_for + DAY))

    def _now(self) -> float:
        return self._log.lease.now() if self._log.lease else self._setup.store.now()


def check_before_dispatch(setup: Setup, message: Message) -> None:
    """Raise ``OverBudget`` if a budget that would apply to this message's turn is spent."""
    if setup.rules.budgets:
        speaker, log = Speaker(setup.user_of(message), message.actor, message.platform), StepLog()
        log.tenant = setup.tenant_of(message) or ""
        Spending(
            Context(setup, setup.scope.conversation(message.conversation), speaker, log)
        ).check()


def check_counts(tokens: Tokens) -> Tokens:
    """Validate the token counts that a handler passed to ``record_usage``."""
    for name, count in tokens._asdict().items():
        check_count(count, name, least=0)
    if tokens.cached_tokens + tokens.cache_write_tokens > tokens.input_tokens:
        raise InvalidValue("input_tokens must include cached_tokens and cache_write_tokens.")
    return tokens
