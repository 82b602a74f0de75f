// The prompt box: streams an answer, marks what arrived together, and shows the speculation report.

// The lane comes first in an option, since a model's name can be wider than the box.
function offerLanes(lanes) {
  const select = byId("lane"), ready = lanes.filter((lane) => lane.ready);
  const options = [...new Set(ready.map((lane) => lane.model))].flatMap((model) => [
    new Option(`any lane · ${model}`, JSON.stringify([model, null])),
    ...ready.filter((lane) => lane.model === model).map((lane) => new Option(`${lane.lane} · ${model}`, addressOf(lane))),
  ]);
  // The choice outlasts a restart, so that a prompt never goes to another lane unnoticed.
  if (select.value && !options.some((option) => option.value === select.value)) {
    const [model, lane] = JSON.parse(select.value);
    options.push(new Option(`${lane ?? "any lane"} (not ready) · ${model}`, select.value));
  }
  const listed = (items) => [...items].map((option) => option.text).join();
  if (listed(options) === listed(select.options)) return;
  for (const option of options) option.selected = option.value === select.value;
  select.replaceChildren(...options);
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", part; !(part = await reader.read()).done; ) {
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice(6)));
  }
}

// Returns the answer's finish reason, or null if its stream ended without one.
async function streamAnswer(signal) {
  if (!byId("lane").value) {
    offerLanes((await (await call("draftlane/status")).json()).lanes); // It fails if the cause is the key.
    if (!byId("lane").value) throw new Problem("No lane is ready.");
  }
  const [model, lane] = JSON.parse(byId("lane").value), started = performance.now();
  const response = await call("v1/chat/completions", "POST", {
    model,
    messages: [{ role: "user", content: byId("prompt").value }],
    max_tokens: Number(byId("max-tokens").value),
    temperature: 0,
    stream: true,
    stream_options: { include_usage: true, continuous_usage_stats: true },
    speculation: { report: true, lane },
  }, signal);
  let tokens = 0, first = null, report = null, finish = null;
  for await (const event of events(response)) {
    if (event.error) throw new Problem(event.error.message);
    const delta = event.choices[0]?.delta ?? {}, text = delta.content || delta.reasoning_content;
    const count = (event.usage?.completion_tokens ?? tokens) - tokens;
    tokens += count;
    report = event.speculation ?? report;
    finish = event.choices[0]?.finish_reason ?? finish;
    if (!text) continue;
    first ??= performance.now() - started;
    const band = element("span", `${count > 1 ? "several" : ""} ${delta.content ? "" : "thought"}`, text);
    byId("answer").append(Object.assign(band, { title: count === 1 ? "1 token" : `${count} tokens` }));
  }
  if (report) showReport(report, response.headers.get("x-draftlane-route"), first, tokens / ((performance.now() - started) / 1000));
  return finish;
}

function showReport(report, route, firstMs, rate) {
  const rows = element("tbody", "");
  setRows(rows, [
    ["Lane", report.lane],
    ["Route", route],
    ["Tokens per step", `${report.mean_accepted_length.toFixed(2)} over ${report.steps} steps`],
    ["Drafts accepted", `${report.accepted} of ${report.drafted}`],
    ["First token", firstMs && `${Math.round(firstMs)} ms`],
    ["Tokens per second", rate.toFixed(1)],
    ...(report.transferred_prompt_tokens ? [["KV from prefill", `${report.transferred_prompt_tokens} tokens`]] : []),
  ]);
  byId("report").replaceChildren(
    element("table", "", rows),
    ...(report.accepted ? [element("div", "bars", ...bars(report.per_position)), element("p", "hint", "Acceptance per position, %")] : []),
  );
}

function showEnding(tone, text) {
  Object.assign(byId("ending"), { className: tone, textContent: text });
}

function showRunning(isRunning) {
  byId("send").disabled = isRunning;
  byId("stop").disabled = !isRunning;
}

byId("prompt-form").onsubmit = async (event) => {
  event.preventDefault();
  const request = new AbortController();
  byId("stop").onclick = () => request.abort();
  showRunning(true);
  for (const id of ["answer", "ending", "report"]) byId(id).replaceChildren();
  try {
    const finish = await streamAnswer(request.signal);
    if (finish === null) throw new Problem("The connection closed.");
    if (finish === "length") showEnding("warn", "The answer is cut: it reached its limit of tokens.");
  } catch (error) {
    if (request.signal.aborted) showEnding("warn", "The answer is cut: you stopped it.");
    else showEnding("bad", byId("answer").firstChild ? `The answer is cut. ${explain(error)}` : explain(error));
  }
  showRunning(false);
};
