"use strict";
{
  const INTERVAL = 5000;
  const status = document.getElementById("flu-status");
  const stale = document.getElementById("flu-stale");

  async function refresh() {
    try {
      // A redirect leads to the login page.
      const response = await fetch("?refresh", { redirect: "error", signal: AbortSignal.timeout(3 * INTERVAL) });
      stale.hidden = response.ok;
      const html = await response.text();
      // Not from under somebody who is copying an error, or is about to press a button.
      const inUse = status.querySelector(":focus-visible, :active") || !getSelection().isCollapsed;
      if (response.ok && !inUse) status.innerHTML = html;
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
