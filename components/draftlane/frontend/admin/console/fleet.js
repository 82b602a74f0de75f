// Asks for the fleet's status and policy, and keeps the cards and the alerts current.

const GONE_MS = 600_000; // How long a lane that has left keeps its card, so that one that restarts keeps its place.
const LATE_MS = 2000; // A frozen frontend keeps its connections open, so only its silence tells.
const cards = new Map();
const alerts = { fleet: [], policy: [] };

function cardOf(lane) {
  if (!cards.has(addressOf(lane))) cards.set(addressOf(lane), new Card(lane));
  return Object.assign(cards.get(addressOf(lane)), { listedAt: Date.now() });
}

function showAlerts(source, texts) {
  alerts[source] = texts;
  const box = byId("alerts"), all = [...alerts.fleet, ...alerts.policy];
  while (box.children.length > all.length) box.lastChild.remove();
  all.forEach((text, index) => setText(box.children[index] ?? box.appendChild(element("p", "")), text));
}

function alertsOf({ ready, alerts, lanes, prefill_workers }) {
  return [
    !ready && "No worker is ready, so requests get a 503.",
    ...alerts,
    ...lanes.map((lane) => lane.alert && `${lane.lane}: ${lane.alert}`),
    ...lanes.flatMap((lane) => lane.workers.map(
      (worker) => worker.withdrawn && `${lane.lane}: worker ${worker.id} has withdrawn, as its acceptance is far below its peers'.`,
    )),
    ...prefill_workers.filter((worker) => !worker.lanes.length).flatMap((worker) => Object.entries(worker.unpaired).map(
      ([lane, fields]) => `Prefill worker ${worker.id} cannot pair with ${lane}. ${fields.join("; ")}`,
    )),
  ].filter(Boolean);
}

function fleetState({ ready }) {
  const count = byId("alerts").children.length;
  if (!ready) return ["bad", "not ready"];
  if (count) return ["warn", count === 1 ? "serving, with an alert" : `serving, with ${count} alerts`];
  return ["good", "serving"];
}

function showLanes({ lanes, lost_workers }) {
  for (const lane of [...lanes, ...lost_workers.filter((worker) => worker.lane)]) cardOf(lane);
  const listed = new Map(lanes.map((lane) => [addressOf(lane), lane]));
  for (const [address, card] of cards) {
    const lane = listed.get(address), lost = lost_workers.filter((worker) => addressOf(worker) === address);
    if (lane?.workers.some((worker) => !lost.some(({ id }) => id === worker.id))) {
      card.show(lane, lost);
    } else if (Date.now() - card.listedAt < GONE_MS) {
      card.showWorkers([], lost);
      card.showOld(lost.length ? ["bad", "cannot serve"] : ["warn", "no workers"]);
    } else {
      card.root.remove();
      cards.delete(address);
    }
  }
}

function showPrefill({ prefill_workers, lost_workers }) {
  const live = prefill_workers.map(({ id, model, running, waiting, kv_usage, lanes }) => [
    id, lanes.length ? ["good", "serving"] : ["warn", "unpaired"], model, running, waiting, percent(kv_usage), lanes.join(", ") || null,
  ]);
  const rows = withLost(live, lost_workers.filter((worker) => !worker.lane), 7);
  setRows(byId("prefill").querySelector("tbody"), rows);
  byId("prefill").hidden = !rows.length;
  byId("prefill").classList.remove("old");
}

function showTeams({ teams }) {
  const rows = teams.map(({ name, running, waiting, requests, tokens, refused }) => [
    name || "(no name)", running, waiting, ...[requests, tokens, refused].map((count) => count.toLocaleString("en")),
  ]);
  setRows(byId("teams").querySelector("tbody"), rows);
  byId("teams").hidden = !rows.length;
  byId("teams").classList.remove("old");
}

function showAllOld() {
  byId("teams").classList.add("old");
  for (const card of cards.values()) card.showOld(UNKNOWN);
  byId("prefill").classList.add("old");
  markUnknown(byId("prefill"));
}

function showFleet(status) {
  showAlerts("fleet", alertsOf(status));
  setBadge(byId("health"), fleetState(status));
  offerLanes(status.lanes);
  if (status.nats_connected) {
    showLanes(status);
    showPrefill(status);
    showTeams(status);
  } else {
    status.lanes.forEach(cardOf);
    showAllOld();
  }
}

function showTrouble(state, text) {
  setBadge(byId("health"), ["bad", state]);
  showAlerts("fleet", [text]);
  showAllOld();
}

async function refreshFleet() {
  const silent = "The frontend does not answer, so these figures are old.";
  const late = setTimeout(showTrouble, LATE_MS, "no answer", silent);
  try {
    showFleet(await (await call("draftlane/status")).json());
  } catch (error) {
    const isRefused = error.status === 401 || error.status === 403;
    const keyState = sessionStorage.getItem("key") ? "key refused" : "needs a key";
    if (isRefused) showTrouble(keyState, error.message);
    else showTrouble("no answer", `${silent} ${explain(error)}`);
  }
  clearTimeout(late);
  setTimeout(refreshFleet, 1000);
}

// Apart from the fleet, because this one waits on etcd.
async function refreshPolicy() {
  const askedAt = performance.now();
  try {
    const { lanes } = await (await call("draftlane/policy")).json();
    for (const [address, card] of cards) {
      const policy = lanes.find((lane) => addressOf(lane) === address);
      if (policy) card.policy.show(policy, askedAt);
      else card.policy.showUnknown();
    }
    showAlerts("policy", []);
  } catch (error) {
    for (const card of cards.values()) card.policy.showUnknown();
    const isEtcd = error.status === 503 || error.name === "TimeoutError";
    showAlerts("policy", isEtcd ? [`Policy is unknown, and cannot be changed. Workers keep the policy that they have. ${explain(error)}`] : []);
  }
  setTimeout(refreshPolicy, 2000);
}

refreshFleet().then(refreshPolicy);
