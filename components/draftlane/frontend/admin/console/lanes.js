// The fleet, asked for once a second. Live figures are differences between a worker's running totals.

const HISTORY = 60;
const WINDOW = 4; // Workers report twice a second, so a difference over one poll would jump.
const REASONS = {
  "only-lane": "No other lane could run the request",
  "opted-out": "The request wanted no drafts",
  conversation: "The conversation's prefix is cached here",
  weight: "Policy gives this lane a share",
  measuring: "To keep this lane's speed known",
  fastest: "The earliest expected finish",
  idlest: "No lane had been timed yet",
  retry: "Another lane failed, or was too short",
};
const cards = new Map();
const addressOf = (lane) => JSON.stringify([lane.model, lane.lane]);

class Card {
  constructor(lane) {
    this.root = byId("lane-card").content.firstElementChild.cloneNode(true);
    this.root.classList.toggle("plain", !lane.method);
    this.parts = Object.fromEntries([...this.root.querySelectorAll("[data-part]")].map((each) => [each.dataset.part, each]));
    Object.assign(this, { samples: [], rates: [], depths: [], edited: new Set(), positions: lane.speculation.per_position });
    this.parts.policy.oninput = (event) => this.edited.add(event.target.name);
    this.parts.policy.onsubmit = (event) => this.applyPolicy(event, lane);
    byId("lanes").append(this.root);
  }

  show(lane) {
    const { parts } = this;
    parts.name.textContent = `${lane.model} · ${lane.lane}`;
    showHealth(parts.ready, lane.ready, lane.ready ? "ready" : "cannot serve");
    parts.about.textContent = [lane.drafter, `context ${lane.context_length}`, lane.role === "decode" && "decode"].filter(Boolean).join(", ");
    this.showLive(lane);
    parts.workers.replaceChildren(...tableRows(
      ["worker", "health", "running", "waiting", "KV", "tokens/step", "depth", "mode"],
      lane.workers.map(workerCells),
    ));
    parts.reason.textContent = [...new Set(lane.workers.map((worker) => worker.governor?.reason))].join(" ");
    const routes = Object.entries(lane.routed).sort((a, b) => b[1] - a[1]);
    parts.routes.replaceChildren(routes.length ? "Routed here because" : "Nothing routed here yet", ...routes.map(
      ([reason, count]) => Object.assign(element("span", "badge", `${reason} ${count}`), { title: REASONS[reason] ?? "" }),
    ));
  }

  showLive(lane) {
    const now = performance.now() / 1000;
    this.samples = [...this.samples, { now, workers: new Map(lane.workers.map((each) => [each.id, each])) }].slice(-WINDOW);
    const [past] = this.samples;
    const stayed = lane.workers.filter((worker) => past.workers.has(worker.id));
    const gain = (read) => total(stayed, (worker) => read(worker) - read(past.workers.get(worker.id)));
    const steps = gain((worker) => worker.speculation.steps);
    if (steps > 0) {
      const acceptedAt = (index) => ({ speculation }) => (speculation.per_position[index] ?? 0) * speculation.steps;
      this.positions = lane.speculation.per_position.map((_, index) => gain(acceptedAt(index)) / steps);
    }
    const rate = now > past.now ? gain((worker) => worker.generated_tokens) / (now - past.now) : 0;
    const depth = total(lane.workers, (worker) => worker.governor?.depth ?? 0) / (lane.workers.length || 1);
    const engine = lane.workers.some((worker) => worker.engine === "sim") ? "simulated" : "";
    const show = (part, figure, note) => this.parts[part].replaceChildren(figure, element("small", "", note));
    show("rate", Math.round(rate).toLocaleString("en"), engine);
    show("depth", depth.toFixed(1), `of ${lane.workers[0]?.governor?.ceiling ?? "-"}`);
    show("length", (1 + total(this.positions, (share) => share)).toFixed(2), "tokens a step");
    this.parts.positions.replaceChildren(...bars(this.positions));
    this.rates = plot(this.parts.rates, this.rates, rate);
    this.depths = plot(this.parts.depths, this.depths, depth);
  }

  showPolicy(policy) {
    const values = { ...policy, weight: policy.weight === null ? null : +(100 * policy.weight).toFixed(3) };
    for (const input of this.parts.policy.querySelectorAll("input")) {
      if (!this.edited.has(input.name)) input.value = values[input.name] ?? "";
    }
  }

  // Only what was edited is sent, so that somebody else's change to another field stands.
  async applyPolicy(event, lane) {
    event.preventDefault();
    const form = this.parts.policy, note = form.querySelector("output");
    const change = { model: lane.model, lane: lane.lane };
    for (const name of this.edited) {
      const text = form.elements[name].value;
      change[name] = text === "" ? null : text === "auto" ? text : Number(text) / (name === "weight" ? 100 : 1);
    }
    try {
      const { lanes } = await (await call("draftlane/policy", "PATCH", change)).json();
      this.edited.clear();
      this.showPolicy(lanes[0]);
      note.replaceChildren(element("span", "good", "Applied"));
    } catch (error) {
      note.replaceChildren(element("span", "bad", error.message));
    }
  }
}

function workerCells({ id, withdrawn, running, waiting, kv_usage, speculation, governor }) {
  const health = element("span", withdrawn ? "bad" : "good", withdrawn ? "withdrawn" : "serving");
  const perStep = speculation.steps ? speculation.mean_accepted_length.toFixed(2) : null;
  return [id, health, running, waiting, percent(kv_usage), perStep, governor?.depth.toFixed(1), governor?.mode];
}

function plot(svg, history, value) {
  const values = [...history, value].slice(-HISTORY - 1), top = 1.1 * Math.max(...values, 1);
  const start = HISTORY + 1 - values.length;
  const points = values.map((each, index) => `L${start + index},${20 - (20 * each) / top}`);
  svg.firstElementChild.setAttribute("d", `M${start},21${points.join("")}h1V21`);
  return values;
}

function showHealth(badge, isGood, text) {
  Object.assign(badge, { className: `badge ${isGood ? "good" : "bad"}`, textContent: text });
}

function showAlerts(texts) {
  const box = byId("alerts");
  if (box.textContent !== texts.join("")) box.replaceChildren(...texts.map((text) => element("p", "", text)));
}

function alertsOf({ ready, lanes, prefill_workers }) {
  return [
    !ready && "No worker is ready, so requests get a 503.",
    ...lanes.map((lane) => lane.alert && `${lane.lane}: ${lane.alert}`),
    ...lanes.flatMap((lane) => lane.workers.map(
      (worker) => worker.withdrawn && `${lane.lane}: worker ${worker.id} has withdrawn, as its acceptance is far below its peers'.`,
    )),
    ...prefill_workers.filter((worker) => !worker.lanes.length).flatMap((worker) => Object.entries(worker.unpaired).map(
      ([lane, fields]) => `Prefill worker ${worker.id} cannot pair with ${lane}. ${fields.join("; ")}`,
    )),
  ].filter(Boolean);
}

function showFleet(status) {
  showHealth(byId("health"), status.ready, status.ready ? "serving" : "not ready");
  showAlerts(alertsOf(status));
  const lanes = new Map(status.lanes.map((lane) => [addressOf(lane), lane]));
  for (const [address, card] of cards) {
    if (!lanes.has(address) && cards.delete(address)) card.root.remove();
  }
  for (const [address, lane] of lanes) {
    if (!cards.has(address)) cards.set(address, new Card(lane));
    cards.get(address).show(lane);
  }
  byId("prefill").hidden = !status.prefill_workers.length;
  byId("prefill").querySelector("table").replaceChildren(...tableRows(
    ["worker", "model", "running", "waiting", "KV", "paired with"],
    status.prefill_workers.map((each) => [each.id, each.model, each.running, each.waiting, percent(each.kv_usage), each.lanes.join(", ") || null]),
  ));
  offerLanes(status.lanes);
}

async function keepShowingFleet() {
  try {
    showFleet(await (await call("draftlane/status")).json());
  } catch (error) {
    const needsKey = error.status === 401;
    showHealth(byId("health"), false, needsKey ? "needs a key" : "no answer");
    showAlerts([needsKey ? "Enter the API key above. To change policy, enter the admin key." : `The frontend does not answer, so these figures are old. ${error.message}`]);
  }
  setTimeout(keepShowingFleet, 1000);
}

// Apart from the fleet, because this one waits on etcd.
async function keepShowingPolicy() {
  const { lanes } = await call("draftlane/policy").then((response) => response.json(), () => ({ lanes: [] }));
  for (const policy of lanes) cards.get(addressOf(policy))?.showPolicy(policy);
  setTimeout(keepShowingPolicy, 3000);
}

keepShowingFleet().then(keepShowingPolicy);
