// A lane's policy form. An input's `defaultValue` is the stored setting, so a different `value` is an unsaved edit.

const isEdited = (input) => input.value !== input.defaultValue;
const HINTS = { depth: "Depth is auto or a whole number.", max_depth: "Ceiling is a whole number.", weight: "Share is a number from 0 to 100." };

class PolicyForm {
  constructor(form, lane) {
    Object.assign(this, { form, lane, inputs: [...form.querySelectorAll("input")], appliedAt: 0, isSent: false });
    form.oninput = () => ((this.isSent = false), this.showEdits());
    form.onsubmit = (event) => (event.preventDefault(), this.apply());
    this.showUnknown();
  }

  // Unsaved edits stay.
  showUnknown() {
    for (const input of this.inputs.filter((each) => !isEdited(each))) {
      Object.assign(input, { value: "", defaultValue: "", placeholder: "unknown", disabled: true });
    }
  }

  // An edit of a setting that somebody else has since changed is dropped, as it would undo their change.
  show(policy, askedAt) {
    if (askedAt < this.appliedAt) return;
    const stored = textsOf(policy), differs = (input) => settingOf(input) !== settingOf(input, stored[input.name]);
    const changed = this.inputs.filter((input) => input.defaultValue !== stored[input.name] || (isEdited(input) && this.isSent && !differs(input)));
    const edits = changed.filter(isEdited), overruled = edits.some(differs);
    for (const input of changed) input.value = input.defaultValue = stored[input.name];
    for (const input of this.inputs) Object.assign(input, { placeholder: input.dataset.unset, disabled: false });
    if (edits.length) this.showEdits();
    if (overruled) this.note("warn", "Somebody else changed this policy. Their value has replaced your edit.");
  }

  showEdits() {
    for (const input of this.inputs) input.classList.toggle("edited", isEdited(input));
    if (this.inputs.some(isEdited)) this.note("warn", "Not applied yet");
    else this.note("good", this.isSent ? "Applied" : "");
  }

  async apply() {
    const edited = this.inputs.filter(isEdited), sent = edited.map((input) => input.value);
    if (!edited.length) return this.note("", "Nothing was changed");
    const unreadable = edited.find((input) => settingOf(input) === undefined);
    if (unreadable) return this.note("bad", `Not applied. ${HINTS[unreadable.name]}`);
    const change = Object.fromEntries(edited.map((input) => [input.name, settingOf(input)]));
    this.isSent = true;
    this.note("", "Applying");
    try {
      const { lanes } = await (await call("draftlane/policy", "PATCH", { ...this.lane, ...change })).json();
      edited.forEach((input, index) => (input.defaultValue = sent[index]));
      this.show(lanes[0], (this.appliedAt = performance.now()));
      this.showEdits();
    } catch (error) {
      // Only a refusal proves that nothing was stored. Otherwise `show` learns it, and may have already.
      if (error.status < 500) this.note("bad", `Not applied. ${error.message}`);
      else if (edited.some(isEdited)) this.note("warn", `Not confirmed, so it may still take effect. ${explain(error)}`);
    }
  }

  note(tone, text) {
    Object.assign(this.form.querySelector("output"), { className: tone, textContent: text });
  }
}

function textsOf({ depth, max_depth, weight }) {
  const share = weight === null ? "" : +(100 * weight).toFixed(3);
  return { depth: `${depth ?? ""}`, max_depth: `${max_depth ?? ""}`, weight: `${share}` };
}

// Undefined if the text is no setting. An input of type number would drop the comma of 0,5 and give 5.
function settingOf({ name, value }, typed = value) {
  const text = typed.trim();
  if (text === "") return null;
  if (text === "auto") return name === "depth" ? text : null;
  if (name !== "weight") return /^\d{1,9}$/.test(text) ? Number(text) : undefined;
  const share = parseFloat(text.replace(",", ".")) / 100;
  return /^\d*[.,]?\d+ ?%?$/.test(text) && share <= 1 ? share : undefined;
}
