from importlib import import_module

from django.apps import AppConfig
from django.core import checks
from django.core.signals import request_started
from django.utils.module_loading import autodiscover_modules
from django.utils.translation import gettext_lazy as _

from chat_state.checks import check_settings, check_stores, check_stores_for_deploy
from chat_state.process.shutdown import shutdown
from chat_state.runtime.turns.watcher import watcher


class ChatStateConfig(AppConfig):
    """Registers the checks, and imports every installed app's ``bots.py``."""

    name = "chat_state"
    verbose_name = _("Chat state")
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        import_module("chat_state.log")
        checks.register(check_stores, "chat_state")
        checks.register(check_stores_for_deploy, "chat_state", deploy=True)
        checks.register(check_settings, "chat_state")
        shutdown.listen()
        request_started.connect(watcher.start)
        autodiscover_modules("bots")
