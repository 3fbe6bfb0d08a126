"use strict";
{
  const INTERVAL = 5000;
  const status = document.getElementById("flu-status");
  const stale = document.getElementById("flu-stale");

  function isSame(shown, fresh) {
    return shown.nodeName === fresh.nodeName && shown.dataset?.key === fresh.dataset?.key;
  }

  // Changes only what differs, so that selected text stays selected and a focused button keeps the focus.
  function update(shown, fresh) {
    if (shown.nodeType !== Node.ELEMENT_NODE) {
      if (shown.data !== fresh.data) shown.data = fresh.data;
      return;
    }
    for (const name of shown.getAttributeNames()) {
      if (!fresh.hasAttribute(name)) shown.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
    }
    const unused = [...shown.childNodes];
    for (const child of [...fresh.childNodes]) {
      const place = unused.findIndex((node) => isSame(node, child));
      // Only an element may pass others: blank text would match anywhere, and take the elements before it away.
      if (place === 0 || (place > 0 && child.nodeType === Node.ELEMENT_NODE)) {
        for (const gone of unused.splice(0, place)) gone.remove();
        update(unused.shift(), child);
      } else {
        shown.insertBefore(child, unused[0] ?? null);
      }
    }
    for (const gone of unused) gone.remove();
  }

  async function refresh() {
    try {
      // A redirect leads to the login page.
      const response = await fetch("?refresh", { redirect: "error", signal: AbortSignal.timeout(3 * INTERVAL) });
      stale.hidden = response.ok;
      const fresh = status.cloneNode();
      fresh.innerHTML = await response.text();
      if (response.ok) update(status, fresh);
    } catch {
      stale.hidden = false;
    }
  }

  async function refreshForEver() {
    if (!document.hidden) await refresh();
    setTimeout(refreshForEver, INTERVAL);
  }

  setTimeout(refreshForEver, INTERVAL);
}
