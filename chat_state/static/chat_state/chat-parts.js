// The cards and the sources under a reply.

const { build } = await import(document.querySelector('script[data-chat-module="elements"]').src);

const drawn = new WeakMap(); // By element: the card that it shows, and the function that has drawn it.

function draw(card, renderer) {
  try {
    return renderer?.(card.data, card) ?? card.text;
  } catch (error) {
    reportError(error);
    return card.text;
  }
}

/** A card is drawn again only if it or its renderer has changed, so that what the user has done in it stays. */
export function showCards(parent, cards, renderers) {
  cards.forEach((card, at) => {
    const element = parent.children[at] ?? parent.appendChild(build(["div", { class: "chat-card", dir: "auto" }]));
    const [json, renderer] = [JSON.stringify(card), Object.hasOwn(renderers, card.name) ? renderers[card.name] : undefined];
    if (drawn.get(element)?.json === json && drawn.get(element).renderer === renderer) return;
    drawn.set(element, { json, renderer });
    element.dataset.name = card.name;
    element.replaceChildren(...[draw(card, renderer)].filter(Boolean));
  });
  while (parent.children.length > cards.length) parent.lastChild.remove();
}

export function showSources(list, sources) {
  list.replaceChildren(...sources.map(({ url, title }) => {
    const link = { class: "chat-chip", href: url, title: url, target: "_blank", rel: "noopener noreferrer nofollow", dir: "auto" };
    return build(["li", {}, ["a", link, title || url.replace(/^https?:\/\//i, "")]]);
  }));
}
