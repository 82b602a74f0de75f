// What the rest shares. All text reaches the page through `element` or `textContent`, never as markup.

const byId = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;
const total = (items, read) => items.reduce((sum, item) => sum + read(item), 0);
const POSITIONS_SHOWN = 12;

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function tableRows(header, rows) {
  const line = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell ?? "-")));
  return [line("th", header), ...rows.map((cells) => line("td", cells))];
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

// Paths are relative, so the console also works behind a proxy's prefix.
async function call(path, method = "GET", body = undefined, signal = AbortSignal.timeout(10_000)) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { method, headers, signal, body: body && JSON.stringify(body) });
  if (!response.ok) {
    const { error } = await response.json().catch(() => ({ error: { message: response.statusText } }));
    throw Object.assign(new Error(error.message), { status: response.status });
  }
  return response;
}

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
};
