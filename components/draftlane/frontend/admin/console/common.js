// What the rest shares. All text reaches the page through `element` or `setText`, never as markup.

const byId = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;
const milliseconds = (seconds) => (seconds == null ? "-" : (1000 * seconds).toFixed(seconds < 0.1 ? 1 : 0));
const addressOf = (lane) => JSON.stringify([lane.model, lane.lane]);
const POSITIONS_SHOWN = 12;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

// Text that is replaced, even by the same text, loses the reader's selection.
function setText(node, text) {
  if (node.textContent !== String(text)) node.textContent = text;
}

function setBadge(badge, [tone, text]) {
  badge.className = `badge ${tone}`;
  setText(badge, text);
}

// Updates a table's body in place. A row is known by its first cell. A cell is text, or a badge's [tone, text].
function setRows(body, rows) {
  const present = new Map([...body.rows].map((row) => [row.cells[0].textContent, row]));
  for (const [key, row] of present) {
    if (!rows.some((cells) => cells[0] === key)) row.remove();
  }
  rows.forEach((cells, place) => {
    const row = present.get(cells[0]) ?? body.insertRow(place);
    cells.forEach((value, index) => {
      const cell = row.cells[index] ?? row.insertCell();
      if (Array.isArray(value)) setBadge(cell.firstChild ?? cell.appendChild(element("span", "")), value);
      else setText(cell, value ?? "-");
    });
  });
}

function bars(shares) {
  const shown = shares.slice(0, Math.min(shares.findLastIndex((share) => share > 0) + 1, POSITIONS_SHOWN));
  return shown.map((share, index) => {
    const bar = element("i", "");
    bar.style.height = `${Math.max(1, 36 * share)}px`;
    const column = element("div", "", `${Math.round(100 * share)}`, bar);
    column.title = `Position ${index + 1}: accepted in ${percent(share)} of steps`;
    return column;
  });
}

// An error whose message is written for the reader. Those of browsers are not, and differ between them.
class Problem extends Error {}

function explain(error) {
  if (error instanceof Problem) return error.message;
  if (error.name === "TimeoutError" || error.name === "AbortError") return "No answer came in time.";
  return error.name === "SyntaxError" ? "The answer could not be read." : "The connection to the frontend failed.";
}

// Paths are relative, so the console also works behind a proxy's prefix.
async function call(path, method = "GET", body = undefined, signal = AbortSignal.timeout(10_000)) {
  const headers = { "content-type": "application/json" };
  const key = sessionStorage.getItem("key");
  // A header holds bytes, so `fetch` would throw on a key with other characters.
  if (key) headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  const message = keyProblem(key, response.status, error?.code) ?? error?.message ?? `The server answered HTTP ${response.status}.`;
  throw Object.assign(new Problem(message), { status: response.status });
}

// The frontend's own messages about keys are written for programs.
function keyProblem(key, status, code) {
  if (code === "admin_key_required") return "Changing policy takes the admin key. Enter it at the top of this page.";
  if (status !== 401) return null;
  if (!key) return "This frontend needs a key. Enter the API key at the top of this page, or the admin key to change policy.";
  if (/["'`]|[^ -~]/.test(key)) return "The key was refused. It holds quotation marks or special characters, which may have come with pasting.";
  return "The key was refused. Check it, and enter it again.";
}

function useKey(key) {
  sessionStorage.setItem("key", key);
  byId("key").value = "";
  byId("key-in-use").hidden = !key;
  byId("teams").hidden = true; // Another key may see other teams.
}

byId("key-form").onsubmit = (event) => (event.preventDefault(), useKey(byId("key").value.trim()));
byId("forget-key").onclick = () => useKey("");
useKey(sessionStorage.getItem("key") ?? "");
