// Keeps a page that is marked as live up to date, without losing the keyboard's place.
"use strict";
let shown = document.querySelector("main").innerHTML;

async function update() {
  const main = document.querySelector("main");
  if (!main.hasAttribute("data-live")) return;
  let fresh = null;
  try {
    const page = await (await fetch(location.href)).text();
    fresh = new DOMParser().parseFromString(page, "text/html").querySelector("main");
  } catch {
    // The notice below says so.
  }
  document.getElementById("out-of-date").hidden = fresh !== null;
  if (fresh && fresh.innerHTML !== shown) {
    const focused = document.activeElement.id;
    shown = fresh.innerHTML;
    main.replaceWith(fresh);
    document.getElementById(focused)?.focus({ preventScroll: true });
  }
  setTimeout(update, 2000);
}
setTimeout(update, 1000);
