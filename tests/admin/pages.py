import html
import re

from chat_state.testing.helpers import wait_until

BASE = "/admin/chat_state/"
HOSTILE = "<script>alert(1)</script>"


def page(client, path, **query):
    return text_of(client.get(path if path.startswith("/") else BASE + path, query or None))


def text_of(response):
    assert response.status_code == 200, response
    text = response.content.decode()
    assert HOSTILE not in text
    return text


def links(text, part):
    return [html.unescape(url) for url in re.findall(r'href="([^"]*)"', text) if part in url]


def confirm(client, form):
    """Submit a confirmation page, and return the page that follows."""
    action = html.unescape(re.search(r'<form method="post" action="(/admin/chat[^"]*)"', form)[1])
    targets = re.findall(r'name="target" value="([^"]*)"', form)
    return client.post(action, {"target": targets}, follow=True).content.decode()


def outcome(client, after_confirming):
    """The page of a batch, once it is over."""
    [url] = links(after_confirming.partition('id="batches"')[0], "/batch/")
    wait_until(lambda: "It is over" in page(client, url), 120)
    return page(client, url)
