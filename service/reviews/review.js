"use strict";

// A case takes no decision until it has been on the screen, untouched, for this long.
const SEEN_MS = 500;
// A letter is a shortcut only if no other follows this soon. Otherwise it is the start of a note.
const LONE_KEY_MS = 350;

const form = document.querySelector("#decision"), notice = document.querySelector("#notice");
let quietSince = performance.now(), pending = null, lastLetter = {time: -Infinity};
const isSeen = () => document.body.classList.contains("seen");

function say(text) {
  notice.textContent = text;
  notice.hidden = !text;
  if (text) notice.scrollIntoView({block: "nearest"});
}

function awaitSeen() {
  const left = quietSince + SEEN_MS - performance.now();
  if (left > 0 && form) setTimeout(awaitSeen, left);
  else document.body.classList.add("seen");
}
awaitSeen();
document.addEventListener("pointerdown", () => { quietSince = performance.now(); });

document.addEventListener("keydown", event => {
  // A key that is held down must not decide the next case unseen.
  if (event.repeat && !event.key.startsWith("Arrow") && event.key !== "Backspace") {
    if (event.key === "Enter" || !event.target.matches("input")) event.preventDefault();
    return;
  }
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Escape") event.target.blur();
  if (event.target.matches("input, select") || event.key.length > 1) return;
  const key = event.key.toLowerCase(), note = form?.elements.note;
  if (note && !note.disabled && performance.now() - lastLetter.time < LONE_KEY_MS) {
    clearTimeout(pending);
    note.value += lastLetter.key;
    note.focus();
    return;
  }
  const button = [...document.querySelectorAll("[data-key]")].find(each => each.dataset.key === key);
  lastLetter = {time: quietSince = performance.now(), key: event.key};
  if (key === "c" && form) {
    event.preventDefault();
    document.querySelector("#pose circle, .value")?.focus();
  } else if (button && isSeen()) {
    pending = setTimeout(() => button.click(), form ? LONE_KEY_MS : 0);
  }
});

document.querySelector("#map-file")?.addEventListener("change", event => {
  const reader = new FileReader(), field = event.target.form.elements.map;
  field.value = "";
  reader.onload = () => { field.value = reader.result; };
  if (event.target.files.length) reader.readAsDataURL(event.target.files[0]);
});

// What was typed stays in this tab until it is saved, through a reload or a new sign-in.
const draftOf = id => `demur ${id}`;
for (const saved of document.querySelectorAll("[data-saved]")) sessionStorage.removeItem(draftOf(saved.dataset.saved));

if (form) {
  const fields = [...form.querySelectorAll("input[name^=value-], input[name=note]")], draft = draftOf(form.dataset.id);
  const kept = JSON.parse(sessionStorage.getItem(draft) ?? "{}");
  for (const field of fields) if (!field.disabled) field.value = kept[field.name] ?? field.value;
  let expiry = null, renewAt = 0, isSending = false;

  // Says whether the service can take a decision now.
  async function hold() {
    const KEPT = "What you typed is kept.";
    let reply;
    renewAt = performance.now() + 2000;
    try {
      reply = await fetch(`/review/${form.dataset.id}/hold`, {method: "POST", signal: AbortSignal.timeout(20000)});
    } catch {
      say(`The service cannot be reached. ${KEPT} Try again when the network is back.`);
      return false;
    }
    if (reply.status === 401) say(`Your session has ended. ${KEPT} Reload the page to sign in again.`);
    else if (!reply.ok) say(`The review store is unavailable. ${KEPT} Try again shortly.`);
    if (!reply.ok) return false;
    const {status, other, seconds} = await reply.json();
    clearTimeout(expiry);
    if (other !== null) {
      say(status === "open" ? `${other} holds this case now. ${KEPT}` : `This case has been ${status} by ${other}. ${KEPT}`);
      return false;
    }
    say("");
    renewAt = performance.now() + 1000 * seconds / 4;
    if (status === "open") expiry = setTimeout(say, 1000 * seconds,
      `Your hold on this case has run out, so someone else may take it. ${KEPT} You can still save it.`);
    return true;
  }

  form.addEventListener("input", () => {
    sessionStorage.setItem(draft, JSON.stringify(Object.fromEntries(fields.map(field => [field.name, field.value]))));
    if (performance.now() > renewAt) hold();
  });
  form.addEventListener("submit", async event => {
    const button = event.submitter;
    if (button.dataset.checked || button.value === "skip") return;
    event.preventDefault();
    if (!isSeen() || isSending) return;
    isSending = true;
    isSending = await hold();
    if (!isSending) return;
    button.dataset.checked = "yes";
    form.requestSubmit(button);
    delete button.dataset.checked;
  });
  addEventListener("pageshow", () => { isSending = false; });
  if (form.dataset.open) hold();
}
