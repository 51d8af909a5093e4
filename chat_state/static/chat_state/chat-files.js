// Shows files, and uploads them. A file has a `name`, and its `content` or its `url` on the server, or both.

const { build } = await import(document.querySelector('script[data-chat-module="elements"]').src);

const THUMBNAIL_HEIGHT = 96;

export const fromPicked = (picked) => [...picked].map((content) => ({ name: content.name, content }));

/** For a file that is not sent yet. A picture is drawn on a canvas, since a strict CSP allows no blob: address. */
export function fileChip({ name, content }, kind, ...more) {
  const chip = build(["span", { class: `chat-chip chat-${kind}` }, ["bdi", {}, name], ...more]);
  if (content?.type.startsWith("image/")) {
    createImageBitmap(content, { resizeHeight: THUMBNAIL_HEIGHT }).then((picture) => {
      const canvas = build(["canvas", { width: picture.width, height: picture.height, "aria-hidden": true }]);
      canvas.getContext("bitmaprenderer").transferFromImageBitmap(picture);
      chip.prepend(canvas);
    }, () => {});
  }
  return chip;
}

/** For a file of a stored message. A picture that the browser cannot show becomes a link. */
export function storedFile({ name, url, is_picture }) {
  if (!url) return fileChip({ name }, "file");
  const link = build(["a", { class: "chat-chip chat-file", href: url, download: "" }, ["bdi", {}, name]]);
  if (!is_picture) return link;
  const picture = build(["a", { class: "chat-picture", href: url, target: "_blank" }, ["img", { src: url, alt: name, loading: "lazy" }]]);
  picture.firstChild.onerror = () => picture.replaceWith(link);
  return picture;
}

/** As `fetch`, which cannot tell how much of a body it has sent. */
export function fetchWithProgress(url, { method, headers, body, signal }, onProgress) {
  return new Promise((resolve, reject) => {
    signal.throwIfAborted();
    const request = Object.assign(new XMLHttpRequest(), { onerror: reject, onabort: reject });
    request.upload.onprogress = ({ loaded, total }) => onProgress(loaded / total);
    request.onload = () => resolve({
      status: request.status,
      ok: request.status >= 200 && request.status < 300,
      redirected: request.responseURL !== new URL(url, location).href,
      headers: { get: (name) => request.getResponseHeader(name) },
      json: async () => JSON.parse(request.responseText),
    });
    signal.addEventListener("abort", () => request.abort());
    request.open(method, url);
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    request.send(body);
  });
}
