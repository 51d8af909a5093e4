from importlib import import_module

from django.apps import AppConfig
from django.conf import settings
from django.core import checks
from django.core.signals import request_finished, request_started
from django.db.models.signals import post_migrate
from django.urls import get_resolver
from django.utils.module_loading import autodiscover_modules
from django.utils.translation import gettext_lazy as _

from chat_state.checks import check_settings, check_stores, check_stores_for_deploy
from chat_state.internals import before_threads_end
from chat_state.process import connection_lookup, short_calls
from chat_state.runtime.engine.shutdown import shutdown
from chat_state.runtime.outlet import Outlets
from chat_state.runtime.upkeep.conversion import convert_all
from chat_state.runtime.upkeep.watcher import watcher


class ChatStateConfig(AppConfig):
    """Registers the checks, and imports every installed app's ``bots.py``."""

    name = "chat_state"
    verbose_name = _("Chat state")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        checks.register(check_stores, "chat_state")
        checks.register(check_stores_for_deploy, "chat_state", deploy=True)
        checks.register(check_settings, "chat_state")
        # Import this at start-up, not in one of our threads: a fork during an import would deadlock
        # the child.
        import_module("chat_state.stores.database.outbox")
        connection_lookup.install()
        short_calls.keep_logging_off_loops()
        before_threads_end(shutdown.at_exit)
        post_migrate.connect(convert_all, sender=self)
        request_started.connect(watcher.on_request)
        request_finished.connect(watcher.on_request)
        Outlets.import_urls = _import_urls
        autodiscover_modules("bots")


def _import_urls() -> object:
    """Import the URLconf, where ``web.urls`` adds its outlet. A worker may not have done so."""
    return hasattr(settings, "ROOT_URLCONF") and get_resolver().urlconf_module
