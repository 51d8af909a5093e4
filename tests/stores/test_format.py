"""What stored data depends on."""

from django.core.management import call_command

from chat_state.stores.ids import digest
from chat_state.stores.kinds import KINDS
from chat_state.stores.records import Scope
from chat_state.stores.tokens import action_id


def test_ids_are_made_as_they_were():
    scope = Scope.of("chat_state", "bot")
    assert digest("chat_state", "k") == "19a56e5fd59d2cef3437d2ab970b3851716dfee6"
    assert scope.conversation("c").id == "e4cd8ae69d262f6e7cce6f663e40aa1cffd7411c"
    assert scope.user_ref("web:U1") == "de84f0aebd07a11cd0a0027fc1cce8bb270d7863"
    assert action_id("chat_state", "cs_" + "a" * 21) == "f6f6c6936e244a858eed511ec51148dcd39a044e"


def test_kinds_keep_their_names():
    assert {kind.name for kind in KINDS} >= {
        *("head", "turns", "steps", "chunks", "receipt", "slots", "state", "subscribed"),
        *("owners", "actions", "allowed", "transcripts", "job"),
    }


def test_the_migrations_make_the_models():
    call_command("makemigrations", "chat_state", check=True, dry_run=True, verbosity=0)
