"use strict";
{
  // After a double click the browser would show the answer to the second, which only says that the first was there.
  // A later click counts, since the user may have stopped the first request.
  const PATIENCE = 1000;
  let sentAt = -Infinity;

  document.addEventListener("submit", (event) => {
    if (event.target.method !== "post" || event.defaultPrevented) return;
    if (performance.now() < sentAt + PATIENCE) event.preventDefault();
    else sentAt = performance.now();
  });
  // The back button may bring this very page back.
  window.addEventListener("pageshow", () => (sentAt = -Infinity));
}
