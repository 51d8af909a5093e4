"""What the tests do on a page."""

import pytest

from chat_state.testing.helpers import wait_until

expect = pytest.importorskip("playwright.sync_api").expect
_STORED = """async () => {
  const result = (asked) => new Promise((done) => (asked.onsuccess = () => done(asked.result)));
  const database = await result(indexedDB.open("chat-state"));
  const files = await result(database.transaction("files").objectStore("files").count());
  database.close();
  return sessionStorage.length + localStorage.length + files;
}"""


def say(page, text):
    box = page.get_by_role("textbox")
    box.fill(text)
    box.press("Enter")


def until(page, condition):
    """Playwright runs its routes and listeners only during a call."""
    wait_until(lambda: page.wait_for_timeout(0) or condition(), 60)


def count_stored(page):
    """The records and files that the widget has saved."""
    return page.evaluate(_STORED)


def go_offline(page, pattern="**/chat/**"):
    """The page's requests to the chat fail. It gives the list of those that it has tried."""
    tried = []
    page.route(pattern, lambda route: (tried.append(route.request), route.abort()))
    return tried


def lose_the_answer(route):
    route.fetch()
    route.abort()
