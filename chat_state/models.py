"""The tables of ``DatabaseStore``. Write to them through the store, which keeps them consistent.

No ``__str__`` holds a key, a user id or message text: the admin log would keep it for good.
``stores/kinds.py`` declares which model has each kind of record.
"""

from django.db import models
from django.db.models.functions import Coalesce
from django.utils.translation import gettext_lazy as _

from chat_state.fields import (
    AnyTextField,
    DigestField,
    JSONTextField,
    MomentField,
    StoredGeneratedField,
    new_id,
)


class Row(models.Model):
    """A row that is found by a digest, and belongs to one key prefix."""

    id = DigestField(primary_key=True)
    prefix = AnyTextField(_("key prefix"))

    class Meta:
        abstract = True
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self._meta.verbose_name} {self.id[:12]}"


class Subscription(Row):
    """A channel's subscription to a conversation, or a store's own if it has no channel."""

    scope = DigestField(db_default="")
    channel = AnyTextField(_("channel"), default="")
    key = AnyTextField(_("key"))
    active_at = MomentField(null=True)

    class Meta:
        verbose_name = _("subscription")
        verbose_name_plural = _("subscriptions")
        default_permissions = ("view",)
        indexes = (models.Index(fields=["scope", "id"], name="chat_state_subscription_scope"),)


class Lock(Row):
    """A lock that was taken on a store. A turn's lease is in the turn's row."""

    key = AnyTextField(_("key"))
    owner = AnyTextField(_("holder"))
    owner_ref = DigestField()
    acquired_at = MomentField(_("acquired"))
    expires_at = MomentField(_("expires"), db_index=True)

    class Meta:
        verbose_name = _("lock")
        verbose_name_plural = _("locks")
        default_permissions = ("view",)
        permissions = (("release_lock", "Can release locks and leases"),)


class CacheEntry(Row):
    key = AnyTextField(_("key"))
    value = JSONTextField()
    expires_at = MomentField(_("expires"), null=True, db_index=True)

    class Meta:
        verbose_name = _("cache entry")
        verbose_name_plural = _("cache entries")
        default_permissions = ("view",)


class Sequence(Row):
    """The head of a list or queue, whose items have the positions ``range(start, stop)``."""

    kind = models.CharField(max_length=5)
    key = AnyTextField()
    start = models.BigIntegerField(default=0)
    stop = models.BigIntegerField(default=0)
    expires_at = MomentField(null=True, db_index=True)


class SequenceItem(models.Model):
    sequence = models.ForeignKey(
        Sequence, models.DO_NOTHING, db_constraint=False, db_index=False, related_name="+"
    )
    position = models.BigIntegerField()
    value = JSONTextField()

    class Meta:
        default_permissions = ()
        constraints = (
            models.UniqueConstraint(fields=["sequence", "position"], name="chat_state_item_order"),
        )

    def __str__(self) -> str:
        return f"item {self.pk}"


class Conversation(Row):
    """The head of a conversation's turns. Every change to them replaces its ``version``."""

    scope = DigestField()
    channel = AnyTextField(_("channel"))
    key = AnyTextField(_("conversation"))
    version = DigestField()
    last = models.BigIntegerField()
    unfinished = models.IntegerField(_("unfinished turns"))
    waiting = models.IntegerField(_("waiting turns"))
    expires_at = MomentField()
    due_at = MomentField(null=True)
    timers = models.IntegerField(db_default=0)
    timer_at = MomentField(null=True)
    woken_for = MomentField(null=True)
    tenant_ref = DigestField(db_default="")
    early_edits = models.TextField(db_default="")
    trail = models.CharField(max_length=255, db_default="")
    staff_ref = DigestField(db_default="")

    class Meta:
        verbose_name = _("conversation")
        verbose_name_plural = _("conversations")
        default_permissions = ("view",)
        permissions = (("erase_conversation", "Can erase a conversation"),)
        indexes = (
            models.Index(fields=["unfinished", "expires_at"], name="chat_state_conv_idle"),
            models.Index(fields=["scope", "due_at"], name="chat_state_conv_due"),
        )


class ThreadState(Row):
    """A conversation's state. A write compares ``tag`` to check that the state is unchanged."""

    scope = DigestField(db_default="")
    channel = AnyTextField()
    key = AnyTextField()
    value = JSONTextField()
    tag = DigestField()
    active_at = MomentField(null=True)

    class Meta(Row.Meta):
        indexes = (models.Index(fields=["scope", "id"], name="chat_state_state_scope"),)


class Chat(Row):
    """A conversation that has a transcript. ``title`` is empty unless someone has set one."""

    scope = DigestField()
    channel = AnyTextField(_("channel"))
    key = AnyTextField(_("conversation"))
    web_ref = DigestField()
    user_id = AnyTextField(_("user"), db_default="")
    user_ref = DigestField(db_default="")
    tenant = AnyTextField(_("tenant"), db_default="")
    title = AnyTextField(_("title"), db_default="")
    created_at = MomentField(_("created"))
    updated_at = MomentField(_("updated"))
    staff_since = MomentField(null=True)
    staff_reason = AnyTextField(db_default="")
    assignee = AnyTextField(db_default="")

    class Meta(Row.Meta):
        indexes = (
            models.Index(fields=["scope", "updated_at", "id"], name="chat_state_chat_latest"),
            models.Index(fields=["user_ref", "updated_at", "id"], name="chat_state_chat_user"),
            models.Index(fields=["web_ref", "updated_at", "id"], name="chat_state_chat_web"),
            models.Index(fields=["scope", "staff_since", "id"], name="chat_state_chat_staff"),
        )


class Inbox(Chat):
    """A proxy that gives the inbox page its entry in the admin's index, and its permissions."""

    class Meta:
        proxy = True
        verbose_name = _("inbox")
        verbose_name_plural = _("inbox")
        default_permissions = ("view",)
        permissions = (
            ("take_over_chat", "Can take a chat over"),
            ("hand_back_chat", "Can hand a chat back"),
            ("reply_to_chat", "Can reply in a chat"),
            ("decide_approval", "Can decide an approval"),
        )


class InConversation(Row):
    scope = DigestField()
    channel = AnyTextField(_("channel"))
    conversation = AnyTextField(_("conversation"))
    conversation_ref = DigestField()

    class Meta(Row.Meta):
        abstract = True


class Turn(InConversation):
    """An unfinished or failed turn. A finished one leaves only a ``FinishedEvent``."""

    status = models.CharField(
        _("status"),
        max_length=7,
        choices=[
            ("waiting", _("waiting")),
            ("held", _("waiting for a subscription")),
            ("running", _("running")),
            ("failed", _("failed")),
            ("pending", _("pending timer")),
            ("merged", _("merged into a later message")),
        ],
    )
    position = models.BigIntegerField(null=True)
    ready_at = MomentField(null=True)
    lease_until = MomentField(null=True)
    due_at = StoredGeneratedField(
        expression=Coalesce("lease_until", "ready_at"),
        output_field=MomentField(null=True),
        db_persist=True,
    )
    owner = AnyTextField(_("holder"))
    attempt = models.IntegerField(_("attempts"))
    deaths = models.IntegerField(_("workers lost"))
    blame = models.IntegerField(db_default=0)
    blame_if_killed = models.IntegerField(db_default=0)
    failures = models.IntegerField(db_default=0)
    releases = models.IntegerField(db_default=0)
    needs_operator = models.BooleanField()
    kind = models.CharField(max_length=16, db_default="message")
    dedup_ttl = models.FloatField()
    user_ref = DigestField()
    actor_ref = DigestField(db_default="")
    subject_ref = DigestField()
    arrived_at = MomentField(null=True)
    queued_at = MomentField(_("queued"))
    arrival = StoredGeneratedField(
        expression=Coalesce("arrived_at", "queued_at"),
        output_field=MomentField(),
        db_persist=True,
    )
    first_started_at = MomentField(null=True)
    started_at = MomentField(_("started"), null=True)
    failed_at = MomentField(_("failed"), null=True)
    expires_at = MomentField(null=True, db_index=True)
    error = AnyTextField(_("error"))
    failure_reported = models.BooleanField(db_default=False)
    follow_ups = models.TextField(db_default="")
    merged = models.TextField(db_default="")
    backups = models.TextField(db_default="")
    first_id = DigestField(db_default="")
    has_own_step = models.BooleanField(db_default=False)
    has_acted = models.BooleanField(db_default=False)
    fresh_from = models.IntegerField(db_default=0)
    set_by = DigestField(db_default="")
    backed_up_time = MomentField(null=True)
    tenant = AnyTextField(_("tenant"), db_default="")
    line = DigestField(db_default="")
    service = AnyTextField(db_default="")
    parked_from = MomentField(null=True)
    outage_since = MomentField(null=True)
    outage_tries = models.IntegerField(db_default=0)
    payload = JSONTextField()

    class Meta:
        verbose_name = _("turn")
        verbose_name_plural = _("turns")
        default_permissions = ("view",)
        permissions = (
            ("retry_turn", "Can retry failed turns"),
            ("discard_turn", "Can discard failed turns"),
        )
        indexes = (
            models.Index(fields=["conversation_ref", "position"], name="chat_state_turn_order"),
            models.Index(fields=["conversation_ref", "due_at", "id"], name="chat_state_turn_due"),
            models.Index(fields=["scope", "status", "queued_at"], name="chat_state_turn_state"),
            models.Index(fields=["status", "arrival", "id"], name="chat_state_turn_arrival"),
            models.Index(fields=["user_ref", "id"], name="chat_state_turn_user"),
            models.Index(fields=["subject_ref", "id"], name="chat_state_turn_subject"),
            models.Index(fields=["line", "arrival"], name="chat_state_turn_line"),
        )


class TurnStep(models.Model):
    """Something that a turn has done, and that a rerun must not do again."""

    id = DigestField(primary_key=True)
    turn = models.ForeignKey(Turn, models.DO_NOTHING, related_name="+")
    value = JSONTextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"step {self.id[:12]}"


class ReplyChunk(models.Model):
    """One change to the draft of a turn's reply, for web pages."""

    id = DigestField(primary_key=True)
    turn = models.ForeignKey(Turn, models.DO_NOTHING, related_name="+")
    value = JSONTextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"chunk {self.id[:12]}"


class File(InConversation):
    """A file that was sent to a web chat."""

    actor_ref = DigestField()
    name = AnyTextField()
    media_type = AnyTextField()
    size = models.IntegerField()
    path = AnyTextField()
    secret = AnyTextField()
    status = models.CharField(max_length=8)
    turn_id = DigestField()
    message_ref = DigestField()
    created_at = MomentField()
    kept_until = MomentField(db_index=True)

    class Meta(Row.Meta):
        indexes = (
            models.Index(fields=["conversation_ref", "id"], name="chat_state_file_conversation"),
            models.Index(fields=["actor_ref", "created_at", "id"], name="chat_state_file_actor"),
        )


class FilePiece(models.Model):
    """Some of a file's bytes, unless ``STORAGES["chat_state"]`` has them."""

    id = DigestField(primary_key=True)
    file = models.ForeignKey(File, models.DO_NOTHING, related_name="+")
    value = JSONTextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"piece {self.id[:12]}"


class TenantSlots(Row):
    """Which turns count towards one tenant's ``max_running_per_tenant``."""

    version = DigestField()
    holders = JSONTextField()
    expires_at = MomentField(db_index=True)


class ConversationOwner(InConversation):
    """Says that a conversation is one user's alone."""

    user_ref = DigestField(db_index=True)

    class Meta(Row.Meta):
        indexes = (
            models.Index(fields=["scope", "id"], name="chat_state_owner_scope"),
            models.Index(fields=["conversation_ref"], name="chat_state_owner_conv"),
        )


class FinishedEvent(Row):
    """The id of an event whose turn has finished. Until it expires, the event is a duplicate."""

    expires_at = MomentField(db_index=True)


class OutboxItem(models.Model):
    """A notice or a timer's change, written in a user's transaction, until it has been applied."""

    scope = DigestField()
    conversation_ref = DigestField(db_default="")
    user_ref = DigestField(db_default="")
    value = JSONTextField()

    class Meta:
        default_permissions = ()
        indexes = (models.Index(fields=["scope", "id"], name="chat_state_outbox_scope"),)

    def __str__(self) -> str:
        return f"outbox item {self.pk}"


class Action(InConversation):
    """A callback or an approval. It holds digests of its tokens, never the tokens."""

    name = AnyTextField(_("name"))
    terms = JSONTextField()
    user_ref = DigestField(db_index=True)
    created_at = MomentField(_("created"))
    expires_at = MomentField(_("expires"), db_index=True)
    choice = AnyTextField(_("choice"))
    decided_by = AnyTextField(_("decided by"))
    decider_ref = DigestField(db_index=True)
    decided_at = MomentField(_("decided"), null=True)
    summary_in = DigestField(db_default="")
    staff_since = MomentField(null=True)

    class Meta:
        verbose_name = _("action")
        verbose_name_plural = _("actions")
        default_permissions = ("view",)
        permissions = (("revoke_action", "Can revoke actions"),)
        indexes = (
            models.Index(fields=["conversation_ref"], name="chat_state_action_conv"),
            models.Index(fields=["scope", "id"], name="chat_state_action_scope"),
            models.Index(fields=["summary_in", "id"], name="chat_state_action_summary"),
            models.Index(fields=["scope", "staff_since", "id"], name="chat_state_action_staff"),
        )


class AllowedActor(models.Model):
    """Says that an action's terms let an actor click, so that an erasure finds the action."""

    id = DigestField(primary_key=True)
    action = models.ForeignKey(Action, models.DO_NOTHING, db_constraint=False, related_name="+")
    actor_ref = DigestField(db_index=True)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"allowed actor {self.id[:12]}"


class TranscriptEntry(models.Model):
    """An entry in a user's transcript. Its ``id`` gives its order in its conversation."""

    entry_id = DigestField(default=new_id)
    prefix = AnyTextField(_("key prefix"))
    scope = DigestField()
    channel = AnyTextField(_("channel"))
    user_id = AnyTextField(_("user"))
    user_ref = DigestField()
    conversation = AnyTextField(_("conversation"))
    conversation_ref = DigestField()
    position = models.BigIntegerField()
    role = models.CharField(_("role"), max_length=64)
    platform = models.CharField(_("platform"), max_length=64)
    text = AnyTextField(_("text"))
    turn_id = DigestField(db_default="")
    first_turn_id = DigestField(db_default="")
    step_id = DigestField(db_default="")
    actor = AnyTextField(_("actor"), db_default="")
    data = JSONTextField(db_default="")
    message_ref = DigestField(db_default="")
    summary_in = DigestField(db_default="")
    is_given_up = models.BooleanField(db_default=False)
    score = models.SmallIntegerField(_("score"), null=True)
    comment = AnyTextField(_("comment"), db_default="")
    rated_at = MomentField(null=True)
    created_at = MomentField(_("time"))
    expires_at = MomentField(_("expires"), null=True, db_index=True)

    class Meta:
        verbose_name = _("transcript entry")
        verbose_name_plural = _("transcript entries")
        default_permissions = ("view",)
        permissions = (
            ("export_user", "Can export a user's chat data"),
            ("erase_user", "Can erase a user's chat data"),
        )
        constraints = (
            models.UniqueConstraint(fields=["user_ref", "position"], name="chat_state_entry_order"),
        )
        indexes = (
            models.Index(
                fields=["conversation_ref", "user_ref", "position"], name="chat_state_entry_conv"
            ),
            models.Index(fields=["conversation_ref", "id"], name="chat_state_entry_group"),
            models.Index(fields=["entry_id"], name="chat_state_entry_id"),
            models.Index(fields=["message_ref", "id"], name="chat_state_entry_message"),
            models.Index(fields=["summary_in", "id"], name="chat_state_entry_summary"),
            models.Index(fields=["scope", "created_at"], name="chat_state_entry_age"),
            models.Index(fields=["scope", "rated_at"], name="chat_state_entry_rated"),
            models.Index(fields=["platform", "role"], name="chat_state_entry_source"),
        )

    def __str__(self) -> str:
        return f"{self._meta.verbose_name} {self.pk}"


class Feedback(TranscriptEntry):
    """A proxy that gives the feedback page its entry in the admin's index, and a permission."""

    class Meta:
        proxy = True
        verbose_name = _("feedback")
        verbose_name_plural = _("feedback")
        default_permissions = ("view",)


class Usage(Row):
    """One day's requests to one model. Each request is in a row of each ``level``."""

    scope = DigestField()
    level = models.CharField(max_length=7)
    day = MomentField()
    model = AnyTextField()
    tenant = AnyTextField()
    tenant_ref = DigestField()
    user_id = AnyTextField()
    user_ref = DigestField()
    requests = models.BigIntegerField()
    estimated = models.BigIntegerField()
    unpriced = models.BigIntegerField()
    input_tokens = models.BigIntegerField()
    cached_tokens = models.BigIntegerField()
    output_tokens = models.BigIntegerField()
    nanodollars = models.BigIntegerField()
    expires_at = MomentField(null=True, db_index=True)

    class Meta:
        verbose_name = _("usage")
        verbose_name_plural = _("usage")
        default_permissions = ("view",)
        indexes = (
            models.Index(fields=["scope", "level", "day", "id"], name="chat_state_usage_level"),
            models.Index(
                fields=["tenant_ref", "level", "day", "id"], name="chat_state_usage_tenant"
            ),
            models.Index(fields=["user_ref", "day", "id"], name="chat_state_usage_user"),
        )


class JobRun(Row):
    """When a sweep, or ``resume_turns``, last ran."""

    job = models.CharField(max_length=64)
    ran_at = MomentField()


class Overview(JobRun):
    """A proxy that gives the overview page its entry in the admin's index, and a permission."""

    class Meta:
        proxy = True
        verbose_name = _("overview")
        verbose_name_plural = _("overview")
        default_permissions = ("view",)
