"""Files last as long as their message, in the store or in ``STORAGES["chat_state"]``."""

import os
import shutil
from base64 import b64encode
from contextlib import suppress
from io import BytesIO, StringIO

import pytest
from cryptography.fernet import Fernet
from django.core.files.storage import FileSystemStorage
from django.core.management import CommandError, call_command

from chat_state import File, Retry, TranscriptsConfig, get_store, models
from chat_state.runtime import registry
from chat_state.stores.chat import file_bytes, files
from chat_state.stores.kinds import FILE
from chat_state.testing import advance
from chat_state.testing.helpers import outlast
from tests.support.backends import SHARED, store_setting
from tests.web.pages import User, events, said, text
from tests.web.test_edits import settle


@pytest.fixture
def content():
    """Each test's own, since ``raw`` has all that a database holds."""
    return os.urandom(600_000)


@pytest.fixture(params=["store", "folder"])
def kept(request, settings, tmp_path, store, raw, content):
    """Gives whether any of the file is still somewhere."""
    folder = tmp_path / "files"
    if request.param == "folder":
        storage = {"BACKEND": "django.core.files.storage.FileSystemStorage"}
        settings.STORAGES = {"chat_state": storage | {"OPTIONS": {"location": folder}}}

    def find():
        on_disk = any(each.is_file() for each in folder.rglob("*"))
        has_record = any(store.storage.backend.values(FILE["due"], (), ("id",)))
        return on_disk or has_record or b64encode(content[:12]).decode() in raw()

    find.folder = folder
    return find


@pytest.fixture
def make_bot(make_site):
    def make(**options):
        bot = make_site(**{"delivery": "inline"} | options)
        bot.seen = []

        @bot.on_message
        def answer(thread, message):
            bot.seen.append([thread.download(file) for file in message.files])
            assert message.text != "flaky" or thread.attempt > 1
            thread.reply("Seen")

        return bot

    return make


def send(user, content, words="a", **fields):
    part = user.upload(content).json()
    assert user.send(words, files=[part], **fields).status_code == 200
    return part


def fetch(user, part):
    response = user.client.get(part["url"])
    return response.getvalue() if response.status_code == 200 else response.status_code


def test_it_outlives_its_turn_and_a_rerun_and_is_no_part_of_the_turn(
    make_bot, ann, content, kept, raw
):
    bot = make_bot(delivery="background", debounce=60)
    part = send(ann, content, "flaky")
    [turn] = bot.setup.turns.unfinished(bot.scope.conversation(ann.key))
    assert len(bot.setup.turns.contents(turn.id).payload) < 1000
    bot.store.cleanup_expired()
    assert fetch(ann, part) == content
    advance(bot, 61), settle(bot), bot.store.cleanup_expired()
    assert (bot.seen, fetch(ann, part)) == ([[content]] * 2, content)
    assert ann.get().json()[0]["parts"][0] | {"size": len(content)} == part
    [file, words] = bot.transcripts.list("web:ann")[0].parts
    assert (type(file), words, bot.thread(ann.key).download(file)) == (File, "flaky", content)
    assert bot.export_user("web:ann")["files"][0]["base64"] == b64encode(content).decode()


WAYS = {
    "deleted": lambda bot, ann: bot.delete_message(ann.key, "a"),
    "edited away": lambda bot, ann: ann.send("before", text="new", edit=True),
    "edited out": lambda bot, ann: ann.send("a", text="new", edit=True),
    "its chat": lambda bot, ann: ann.post("chats/c/delete"),
    "its user": lambda bot, ann: bot.erase_user("web:ann"),
    "the transcript": lambda bot, ann: bot.transcripts.delete("web:ann"),
}


@pytest.mark.parametrize("way", WAYS)
def test_it_goes_with_its_message(make_bot, ann, content, kept, way):
    bot = make_bot()
    ann.send("before")
    part = send(ann, content)
    assert kept()
    WAYS[way](bot, ann)
    assert (fetch(ann, part), kept()) == (404, False)


@pytest.mark.backends("postgres", "redis")
@pytest.mark.parametrize("way", WAYS)
def test_a_sweep_ends_a_deletion_that_was_cut_short(make_bot, ann, content, kept, way, monkeypatch):
    def die(*arguments):
        raise SystemExit

    bot = make_bot(retry=Retry(attempts=1))
    ann.send("before")
    part = send(ann, content)
    with monkeypatch.context() as patch, suppress(SystemExit):
        patch.setattr(file_bytes, "delete", die)
        WAYS[way](bot, ann)
    assert (fetch(ann, part), kept()) == (404, True)
    bot.store.cleanup_expired()
    assert not kept()


def test_it_expires_with_its_message_or_if_it_gets_none(make_bot, ann, content, kept, monkeypatch):
    bot = make_bot(transcripts=TranscriptsConfig(retention=0.5))
    monkeypatch.setattr(files, "UNSENT_TTL", 0.5)
    parts = [send(ann, content), ann.upload(content).json()]
    outlast(bot.store, 0.6)
    assert [fetch(ann, part) for part in parts] == [404, 404]
    bot.store.cleanup_expired()
    assert not kept()
    refused = ann.send("late", files=parts[1:])
    assert (refused.status_code, "Attach it again" in refused.json()["error"]) == (410, True)


def test_an_erasure_covers_an_upload_with_no_message_and_one_that_waits(
    make_bot, ann, content, kept
):
    bot = make_bot(delivery="background", debounce=60)
    send(ann, content), User(chat="other").upload(content), bot.erase_user("web:ann")
    assert not kept()


def test_an_erasure_during_an_upload_leaves_nothing(make_bot, ann, content, kept, monkeypatch):
    def erase_and_save(*arguments):
        bot.erase_conversation(ann.key)
        return save(*arguments)

    bot, save = make_bot(), file_bytes.save
    monkeypatch.setattr(file_bytes, "save", erase_and_save)
    assert (ann.upload(content).status_code, kept()) == (410, False)


def test_it_stays_through_an_edit_and_a_regeneration(make_bot, ann, content):
    bot = make_bot()
    part = send(ann, content)
    ann.send("a", text="new", edit=True, files=[part]), ann.send("a", text="new", again=True)
    bot.store.cleanup_expired()
    assert (bot.seen, fetch(ann, part)) == ([[content]] * 3, content)


def test_base64_is_stored_once_and_each_protocol_gives_its_address(make_bot, ann, content, store):
    bot, message = make_bot(), said("a")
    message["parts"] += [{"type": "file", "url": "data:;base64,eA==", "mediaType": "image/png"}]
    (
        text(ann.ai(message)),
        text(ann.ai(message)),
        text(ann.ai(message, trigger="regenerate-message")),
    )
    assert len([*store.storage.files.of_conversation(bot.scope.conversation(ann.key))]) == 1
    [_, snapshot, *_] = events(ann.post("ag-ui", {"threadId": "c", "runId": "1"}))
    source = snapshot["messages"][0]["content"][1]["source"]
    assert source["value"] == ann.get().json()[0]["parts"][0]["url"]
    again = {"id": "a", "role": "user", "content": [{"type": "image", "source": source}]}
    text(ann.post("ag-ui", {"threadId": "c", "runId": "2", "messages": [again]}))
    assert bot.seen == [[b"x"]] * 3


def test_a_message_that_was_refused_for_anothers_file_blocks_no_later_run(make_bot, ann, content):
    bot = make_bot()
    source = {"type": "url", "value": send(ann, content)["url"]}
    messages = [{"id": "b", "role": "user", "content": [{"type": "image", "source": source}]}]
    run = {"threadId": "c", "runId": "1", "messages": messages}
    assert ann.post("ag-ui", run).status_code == 409
    messages.append({"id": "c", "role": "user", "content": "next"})
    text(ann.post("ag-ui", run))
    assert bot.seen == [[content], []]


def test_nobody_else_gets_it_or_can_attach_it(make_bot, ann, content):
    bot, bob = make_bot(), User("bob")
    part, absent = send(ann, content), {"url": f"/chat/chats/c/files/{'0' * 40}"}
    assert bob.client.get(part["url"]).content == bob.client.get(absent["url"]).content
    assert (fetch(bob, part), fetch(User(""), part)) == (404, 403)
    assert [user.send("b", files=[part]).status_code for user in (bob, User(chat="d"))] == [410] * 2
    assert len(bot.seen) == 1
    ann.client.cookies.clear()
    assert ann.upload(b"x").status_code == 403


@pytest.mark.parametrize("kind", ["text/html", "image/svg+xml", "application/pdf", "image/png"])
def test_it_is_never_a_page(make_bot, ann, kind):
    make_bot()
    headers = ann.client.get(ann.upload(b"<script>", "é;.html", kind).json()["url"]).headers
    how = (
        ("image/png", "inline")
        if kind == "image/png"
        else ("application/octet-stream", "attachment")
    )
    assert headers["Content-Disposition"] == f"{how[1]}; filename*=utf-8''%C3%A9%3B.html"
    assert (headers["Content-Type"], headers["X-Content-Type-Options"]) == (how[0], "nosniff")
    assert "sandbox" in headers["Content-Security-Policy"]


@pytest.mark.backends(*SHARED)
def test_the_limit_is_20_mib_and_a_larger_body_is_not_read(make_bot, ann, settings):
    bot, most = make_bot(), os.urandom(20 * 2**20)
    settings.MIDDLEWARE = ["django.middleware.csrf.CsrfViewMiddleware"]
    send(ann, most)
    assert (bot.seen == [[most]], ann.upload(most + b"x").status_code) == (True, 413)
    unread = {"CONTENT_LENGTH": str(200 * 2**20), "wsgi.input": (body := BytesIO(b"x"))}
    form = "multipart/form-data; boundary=b"
    refused = ann.client.generic("POST", "/chat/chats/c/files", b"x", form, **unread)
    assert (refused.status_code, "20 MiB" in refused.json()["error"], body.tell()) == (413, True, 0)


def test_uploads_have_a_rate_and_only_so_many_wait_for_a_message(make_bot, ann, monkeypatch):
    make_bot(urls={"rate": 4})
    monkeypatch.setattr(files, "MOST_UNSENT", 2)
    parts = [send(ann, b""), *(ann.upload(b"x").json() for _ in range(3))]
    assert [fetch(ann, part) for part in parts] == [b"", 404, b"x", b"x"]
    assert (ann.upload(b"x").status_code, ann.send("b").status_code) == (429, 200)
    assert User("bob").post("chats/c/files").status_code == 400


def test_it_is_encrypted_and_opens_after_a_rotation(make_bot, ann, content, kept, raw, use_keys):
    use_keys(old := Fernet.generate_key().decode())
    make_bot()
    part = ann.upload(content, "a secret name").json()
    ann.send("a", files=[part])
    stored = raw()
    assert content[:12] not in b"".join(on_disk(kept)) and "a secret name" not in stored
    assert b64encode(content[:12]).decode() not in stored
    use_keys(new := Fernet.generate_key().decode(), old)
    call_command("encrypt_chat_state", stdout=StringIO())
    use_keys(new)
    assert fetch(ann, part) == content


def on_disk(kept):
    return [each.read_bytes() for each in kept.folder.rglob("*") if each.is_file()]


def encrypt():
    call_command("encrypt_chat_state", stdout=(out := StringIO()))
    return sum(int(line.split()[-1]) for line in out.getvalue().splitlines())


def test_one_from_before_the_first_key_is_encrypted_too(
    make_bot, ann, content, kept, raw, use_keys
):
    bot, part = make_bot(), send(ann, content)
    use_keys(Fernet.generate_key().decode())
    assert encrypt() and not encrypt()
    assert content[:12] not in b"".join(on_disk(kept))
    assert b64encode(content[:12]).decode() not in raw()
    assert fetch(ann, part) == content
    bot.delete_message(ann.key, "a")
    assert not kept()


@pytest.mark.parametrize("kept", ["folder"], indirect=True)
class TestWhileAFileIsEncrypted:
    @pytest.fixture
    def sent(self, make_bot, ann, content, kept, use_keys):
        bot, part = make_bot(), send(ann, content)
        use_keys(Fernet.generate_key().decode())
        return bot, part

    @pytest.mark.parametrize("then", ["the command", "an erasure"])
    @pytest.mark.parametrize("at", ["save", "delete"])
    def test_a_crash_leaves_no_plain_copy(self, sent, ann, content, kept, monkeypatch, at, then):
        (bot, part), real = sent, getattr(file_bytes, at)

        def crash(*arguments):
            if at == "save":
                real(*arguments)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(file_bytes, at, crash), encrypt()
        assert fetch(ann, part) == content
        if then == "the command":
            encrypt()
            assert content not in on_disk(kept) and fetch(ann, part) == content
        bot.erase_user("web:ann")
        assert not kept()

    def test_an_erasure_leaves_nothing(self, sent, kept, monkeypatch):
        save = file_bytes.save
        erase_first = lambda *arguments: (sent[0].erase_user("web:ann"), save(*arguments))[1]  # noqa: E731
        monkeypatch.setattr(file_bytes, "save", erase_first)
        encrypt()
        assert not kept()

    @pytest.fixture
    def moved(self, sent, make_bot, settings):
        """The channel, on a copy of its store."""
        prefix = sent[0].store.key_prefix
        for model in (models.File, models.TranscriptEntry):
            rows = [*model.objects.using("default").filter(prefix=prefix)]
            for row in rows:
                row.pk = row.pk if isinstance(row.pk, str) else None
            model.objects.using("postgres").bulk_create(rows)
        aliases = {"default": "sqlite", "new": "postgres"}
        settings.CHAT_STATE = {k: store_setting(v, prefix) for k, v in aliases.items()}
        return make_bot(adapter=get_store("new"))

    @pytest.mark.backends("sqlite")
    def test_a_store_that_was_copied_keeps_it(self, sent, moved, ann, content, kept):
        encrypt()
        assert fetch(ann, sent[1]) == content and content not in on_disk(kept)

    @pytest.mark.backends("sqlite")
    def test_no_sweep_takes_what_a_copy_has_failed_to_encrypt(
        self, sent, moved, ann, content, monkeypatch
    ):
        save, errors = FileSystemStorage._save, [OSError()]

        def fail_once(*arguments):
            if errors:
                raise errors.pop()
            return save(*arguments)

        monkeypatch.setattr(FileSystemStorage, "_save", fail_once)
        monkeypatch.setattr(files, "UNSENT_TTL", 0.0)
        with pytest.raises(CommandError, match="plain: 1"):
            encrypt()
        call_command("cleanup_expired", stdout=StringIO())
        assert fetch(ann, sent[1]) == content

    @pytest.mark.backends("sqlite")
    def test_one_that_was_deleted_after_a_move_is_no_failure(self, moved, ann, kept):
        moved.delete_message(ann.key, "a"), encrypt()
        assert not on_disk(kept)

    @pytest.mark.backends("sqlite")
    def test_a_removed_channels_missing_file_is_counted(self, sent, kept, settings, monkeypatch):
        settings.CHAT_STATE = {"default": store_setting("sqlite", sent[0].store.key_prefix)}
        monkeypatch.delitem(registry.channels, sent[0].name), shutil.rmtree(kept.folder)
        with pytest.raises(CommandError, match="plain: 1"):
            encrypt()

    @pytest.mark.parametrize("method", ["_open", "_save", "delete"])
    def test_an_error_of_the_storage_is_counted_and_loses_nothing(
        self, sent, ann, content, kept, monkeypatch, method
    ):
        def deny(*arguments):
            raise PermissionError

        with monkeypatch.context() as patch, pytest.raises(CommandError, match="plain: 1"):
            patch.setattr(FileSystemStorage, method, deny), encrypt()
        assert fetch(ann, sent[1]) == content
        encrypt()
        assert content not in on_disk(kept) and fetch(ann, sent[1]) == content

    def test_a_record_from_before_can_be_read_and_deleted(self, sent, ann, content, kept, store):
        [earlier] = store.storage.files.of_conversation(sent[0].scope.conversation(ann.key))
        encrypt()
        with store.storage.files.read(earlier) as found:
            assert found.read() == content
        store.storage.files.delete(earlier)
        assert not kept()


@pytest.mark.parametrize("kept", ["folder"], indirect=True)
def test_one_whose_bytes_are_lost_is_counted_and_named(make_bot, ann, kept, use_keys):
    bot, _ = make_bot(), send(ann, b"x")
    shutil.rmtree(kept.folder)
    use_keys(Fernet.generate_key().decode())
    with pytest.raises(CommandError, match="plain: 1"):
        encrypt()
    [file] = bot.export_user("web:ann")["files"]
    assert (file["name"], file["base64"]) == ("a.txt", None)


def test_a_request_that_runs_no_turn_stores_no_file(make_bot, ann, store):
    bot, inline = make_bot(), {"url": "data:;base64,eA=="}
    part = send(ann, b"x")
    ann.send("b"), bot.delete_message(ann.key, "b"), ann.send("b", files=[inline] * 20)
    refused = ann.send("c", files=[part])
    assert (refused.status_code, "another message" in refused.json()["error"]) == (409, True)
    assert len([*store.storage.files.of_conversation(bot.scope.conversation(ann.key))]) == 1


def test_an_edit_can_replace_a_file_by_another_of_its_name(make_bot, ann):
    bot = make_bot()
    for number, content in enumerate(["eA==", "eA==", "eQ=="]):
        ann.send("a", files=[{"url": f"data:;base64,{content}"}], edit=bool(number))
    assert bot.seen == [[b"x"], [b"y"]]


def test_a_file_that_cannot_be_deleted_stops_an_erasure_and_nothing_else(
    make_bot, ann, monkeypatch
):
    def delete(backend, file):
        if file.size == 1:
            raise PermissionError
        working(backend, file)

    bot, working = make_bot(), file_bytes.delete
    send(ann, b"x"), send(ann, b"xx", "b")
    monkeypatch.setattr(file_bytes, "delete", delete)
    ann.send("a", text="new", edit=True), bot.store.cleanup_expired()
    left = bot.setup.storage.files.of_conversation(bot.scope.conversation(ann.key))
    assert (ann.history(), [file.size for file in left]) == (["new", "Seen"], [1])
    with pytest.raises(PermissionError):
        bot.erase_user("web:ann")


@pytest.mark.parametrize("name", [5, True, {}])
def test_a_name_that_is_no_text_is_passed_over(make_bot, ann, name):
    make_bot()
    part = {
        "source": {"type": "url", "value": f"/files/{'0' * 40}"},
        "metadata": {"filename": name},
    }
    message = {"id": "a", "role": "user", "content": [part]}
    assert (
        ann.post("ag-ui", {"threadId": "c", "runId": "1", "messages": [message]}).status_code == 410
    )
