// Names of files and classes reach the page only through textContent and value, so they stay text.

const QUEUES = ["label", "unknown", "suspect"];
const POLL_MILLISECONDS = 2000;
const ADVICE = {
  label: "The least certain come first. Deselect the photos that do not belong, and confirm the rest.",
  unknown: "These are like no class. Select photos of one kind, and name it.",
  suspect: "Move the selected photos to a class, or keep their label.",
  unsorted: "Select photos of one kind, and name their class.",
};
const EMPTY = {
  label: "No photo waits for a label.",
  unknown: "No photo is unknown.",
  suspect: "No label looks wrong.",
};

const byId = (id) => document.getElementById(id);
const picks = () => [...document.querySelectorAll(".pick")];
const isSelected = (pick) => pick.getAttribute("aria-checked") === "true";
const counted = (number) => `${number.toLocaleString("en")} photo${number === 1 ? "" : "s"}`;
const screenful = () => (matchMedia("(max-width: 40rem)").matches ? 9 : 24);

let queue = "label";
let screen = null;
let isBusy = false;
let isTouched = false;
// Photos that were left out of a decision come back first, and Enter must not then give them that class.
const passedOver = new Set();

async function ask(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const reply = await fetch(`labelling/${path}`, body ? post : { cache: "no-store" }).catch(() => {
    throw new Error("The server does not answer.");
  });
  const content = await reply.json().catch(() => ({}));
  if (!reply.ok) {
    const text = typeof content.detail === "string" ? content.detail : `The server answered ${reply.status}.`;
    throw Object.assign(new Error(text), { status: reply.status });
  }
  return content;
}

function say(text, isFault = false) {
  byId("message").textContent = text;
  byId("message").classList.toggle("fault", isFault);
}

// One action at a time, so that a key which is held down cannot decide on a screen that nobody has seen.
async function act(action) {
  if (isBusy) return;
  isBusy = true;
  document.body.setAttribute("aria-busy", "true");
  try {
    await action();
  } catch (error) {
    say(error.message, true);
    if (error.status === 409) await load().catch(() => {});
  } finally {
    isBusy = false;
    document.body.setAttribute("aria-busy", "false");
  }
}

async function load(group = screen?.group ?? "", start = screen?.start ?? 0) {
  screen = await ask(`screen?${new URLSearchParams({ queue, group, start, size: screenful() })}`);
  isTouched = false;
  const shown = screen.groups.find((one) => one.key === screen.group);
  const options = screen.groups.map((one) => new Option(`${one.title} (${one.size})`, one.key));
  byId("groups").replaceChildren(...options);
  byId("groups").value = screen.group;
  byId("classes").replaceChildren(...screen.classes.map((name) => new Option(name)));
  byId("label").value = shown?.suggestion ?? "";
  const isSorted = Boolean(shown) && !["files", "rest"].includes(shown.key);
  // A phone cuts the group's title short.
  const subject = shown && queue === "suspect" ? `${shown.title}. ` : "";
  byId("advice").textContent = !shown ? EMPTY[queue] : subject + ADVICE[isSorted ? queue : "unsorted"];
  // A label that a person gave is not overruled by one press of Enter.
  const selectsAll = isSorted && queue !== "suspect";
  byId("photos").replaceChildren(...screen.photos.map((photo) => card(photo, selectsAll && !passedOver.has(photo.id))));
  for (const id of ["groups", "all", "skip"]) byId(id).disabled = !shown;
  byId("keep").hidden = queue !== "suspect";
  showProgress(screen.progress);
  showSelection();
  scrollTo(0, 0);
  focusPhotos();
}

// The keys work anywhere but in a field.
function focusPhotos() {
  document.activeElement.blur();
  picks()[0]?.focus({ preventScroll: true });
}

function card(photo, selected) {
  const element = byId("photo").content.firstElementChild.cloneNode(true);
  const pick = element.querySelector(".pick");
  pick.dataset.id = photo.id;
  pick.title = photo.name;
  pick.setAttribute("aria-checked", selected);
  pick.querySelector("img").src = `labelling/photos/${photo.id}`;
  pick.querySelector(".name").textContent = photo.name.split("/").at(-1);
  if (photo.probability !== null) {
    pick.querySelector(".probability").textContent = `${Math.round(100 * photo.probability)}%`;
  }
  pick.onclick = () => select([pick], !isSelected(pick));
  element.querySelector(".enlarge").onclick = () => enlarge(pick);
  return element;
}

function select(some, selected) {
  isTouched = true;
  for (const pick of some) pick.setAttribute("aria-checked", selected);
  showSelection();
}

function showSelection() {
  const number = picks().filter(isSelected).length;
  byId("all").textContent = number ? "None" : "All";
  byId("confirm").textContent = `${queue === "suspect" ? "Move" : "Label"} ${number}`;
  byId("keep").textContent = `Keep ${number}`;
  byId("confirm").disabled = byId("keep").disabled = !number;
}

function showProgress(progress) {
  for (const tab of document.querySelectorAll("[data-queue]")) {
    tab.setAttribute("aria-current", tab.dataset.queue === queue);
    tab.querySelector("span").textContent = progress.sizes[tab.dataset.queue].toLocaleString("en");
  }
  byId("progress").textContent = [
    !progress.has_model && "No model yet.",
    progress.version && `Version ${progress.version}.`,
    progress.waiting && `The model has ${counted(progress.waiting)} to look at.`,
    progress.unreadable && `${counted(progress.unreadable)} cannot be read.`,
  ].filter(Boolean).join(" ");
  byId("undo").disabled = progress.undo === null;
}

function enlarge(pick) {
  byId("zoom").querySelector("img").src = `labelling/photos/${pick.dataset.id}?large=true`;
  byId("zoom").querySelector("p").textContent = pick.title;
  byId("zoom").showModal();
}

function decide(label) {
  const photos = picks().filter(isSelected).map((pick) => pick.dataset.id);
  if (!photos.length) return say("Select some photos first.", true);
  if (label?.trim() === "") return byId("label").focus();
  act(async () => {
    const done = await ask("decide", { photos, label });
    for (const pick of picks()) if (!isSelected(pick)) passedOver.add(pick.dataset.id);
    say(done.label ? `Moved ${counted(done.photos)} to ${done.label}.` : `Kept the label of ${counted(done.photos)}.`);
    // A group's number changes as it shrinks, and the least certain class may now be another.
    await (photos.length < picks().length || screen.group === "files" ? load() : load("", 0));
  });
}

function undo() {
  act(async () => {
    const undone = await ask("undo", {});
    say(undone.label ? `Took ${counted(undone.photos)} back from ${undone.label}.` : "Those labels are in doubt again.");
    await load();
  });
}

function skip() {
  const place = screen.groups.findIndex((one) => one.key === screen.group);
  if (place < 0) return;
  const next = screen.start + screen.photos.length;
  const following = screen.groups[(place + 1) % screen.groups.length];
  act(() => (next < screen.groups[place].size ? load(screen.group, next) : load(following.key, 0)));
}

function open(name) {
  act(() => {
    queue = name;
    say("");
    return load("", 0);
  });
}

function moveFocus(across, down) {
  const all = picks();
  const columns = getComputedStyle(byId("photos")).gridTemplateColumns.split(" ").length;
  const place = all.indexOf(document.activeElement);
  all[place < 0 ? 0 : place + across + down * columns]?.focus();
}

const KEYS = {
  arrowleft: () => moveFocus(-1, 0),
  arrowright: () => moveFocus(1, 0),
  arrowup: () => moveFocus(0, -1),
  arrowdown: () => moveFocus(0, 1),
  enter: () => decide(byId("label").value),
  a: () => byId("all").click(),
  c: () => byId("label").select(),
  k: () => queue === "suspect" && decide(null),
  s: skip,
  u: () => byId("undo").click(),
  z: () => picks().includes(document.activeElement) && enlarge(document.activeElement),
  ...Object.fromEntries(QUEUES.map((name, place) => [place + 1, () => open(name)])),
};

document.onkeydown = (event) => {
  const key = event.key.toLowerCase();
  const target = event.target;
  if (event.ctrlKey || event.metaKey || event.altKey || byId("zoom").open) return;
  if (target.matches("input, select")) {
    if (key === "escape") focusPhotos();
  } else if (KEYS[key] && !(key === "enter" && target.matches("button:not(.pick)"))) {
    event.preventDefault();
    if (!event.repeat || key.startsWith("arrow")) KEYS[key]();
  }
};
for (const tab of document.querySelectorAll("[data-queue]")) tab.onclick = () => open(tab.dataset.queue);
byId("groups").onchange = () => act(() => load(byId("groups").value, 0));
byId("all").onclick = () => select(picks(), !picks().some(isSelected));
byId("skip").onclick = skip;
byId("undo").onclick = undo;
byId("keep").onclick = () => decide(null);
byId("label").oninput = () => (isTouched = true);
byId("zoom").onclick = () => byId("zoom").close();
byId("decision").onsubmit = (event) => {
  event.preventDefault();
  decide(byId("label").value);
};

// Photos never change under a person's hands: a screen is replaced only if it is empty, or untouched and unsorted.
async function poll() {
  const progress = await ask("progress").catch(() => null);
  if (progress && !isBusy) {
    showProgress(progress);
    const isEmpty = !screen?.photos.length && progress.sizes[queue];
    const canBeSorted = screen?.group === "files" && !isTouched && progress.has_model && !progress.waiting;
    if (isEmpty || canBeSorted) await act(() => load("", 0));
  }
  setTimeout(poll, POLL_MILLISECONDS);
}

await act(() => load());
setTimeout(poll, POLL_MILLISECONDS / 4);
