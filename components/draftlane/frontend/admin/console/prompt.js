// The prompt box: streams an answer, marks what arrived together, and shows the speculation report.

let running = null;

function offerLanes(lanes) {
  const select = byId("lane"), ready = lanes.filter((lane) => lane.ready);
  const options = [...new Set(ready.map((lane) => lane.model))].flatMap((model) => [
    new Option(`${model}, any lane`, JSON.stringify([model, null])),
    ...ready.filter((lane) => lane.model === model).map((lane) => new Option(`${model}, ${lane.lane}`, addressOf(lane))),
  ]);
  const listed = (items) => [...items].map((option) => option.value).join();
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

async function streamAnswer(signal) {
  if (!byId("lane").value) throw new Error("No lane is ready.");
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
  let tokens = 0, first = null, report = null;
  for await (const event of events(response)) {
    if (event.error) throw new Error(event.error.message);
    const delta = event.choices[0]?.delta ?? {}, text = delta.content || delta.reasoning_content;
    const count = (event.usage?.completion_tokens ?? tokens) - tokens;
    tokens += count;
    report = event.speculation ?? report;
    if (!text) continue;
    first ??= performance.now() - started;
    const band = element("span", `${count > 1 ? "several" : ""} ${delta.content ? "" : "thought"}`, text);
    byId("answer").append(Object.assign(band, { title: count === 1 ? "1 token" : `${count} tokens` }));
  }
  if (report) showReport(report, response.headers.get("x-draftlane-route"), first, tokens / ((performance.now() - started) / 1000));
}

function showReport(report, route, firstMs, rate) {
  const rows = [
    ["Route", route],
    ["Tokens per step", `${report.mean_accepted_length.toFixed(2)} over ${report.steps} steps`],
    ["Drafts accepted", `${report.accepted} of ${report.drafted}`],
    ["First token", firstMs && `${Math.round(firstMs)} ms`],
    ["Tokens per second", rate.toFixed(1)],
    ...(report.transferred_prompt_tokens ? [["KV from prefill", `${report.transferred_prompt_tokens} tokens`]] : []),
  ];
  byId("report").replaceChildren(
    element("table", "", ...tableRows(["Speculation report", report.lane], rows)),
    ...(report.accepted ? [element("div", "bars", ...bars(report.per_position)), element("p", "hint", "Acceptance per position, %")] : []),
  );
}

byId("prompt-form").onsubmit = async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  running = new AbortController();
  byId("send").textContent = "Stop";
  for (const id of ["answer", "report"]) byId(id).replaceChildren();
  try {
    await streamAnswer(running.signal);
  } catch (error) {
    if (!running.signal.aborted) byId("report").replaceChildren(element("p", "bad", error.message));
  }
  running = null;
  byId("send").textContent = "Send";
};
