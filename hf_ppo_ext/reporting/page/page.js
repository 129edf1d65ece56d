// The page of `hf-ppo view`. What a model or a user wrote enters the document only as text nodes, and never as HTML.

const $ = (id) => document.getElementById(id);
const run = JSON.parse($("run").textContent);
const { episodes } = run;
const distinct = (values) => [...new Set(values)];
const steps = distinct(episodes.map((episode) => episode.step)).sort((a, b) => a - b);

const ROWS = 100; // the list grows by this many rows at a time
const MEASURES = { advantages: "Advantage", values: "Value", logprobs: "Log-probability", kl: "KL" };
const ENDINGS = {
  finished: "finished",
  truncated: "truncated",
  response_length: "out of tokens",
  turn_limit: "out of turns",
  timeout: "timed out",
};
const gap = (episode) => episode.outcome - episode.start_value;
// Each order gives an episode's sorting key. Episodes without a score come last.
const ORDERS = {
  "Highest score": (episode) => -(episode.score ?? -Number.MAX_VALUE),
  "Lowest score": (episode) => episode.score ?? Number.MAX_VALUE,
  Longest: (episode) => -episode.tokens.length,
  Shortest: (episode) => episode.tokens.length,
  "Better than expected": (episode) => -gap(episode),
  "Worse than expected": gap,
  Earliest: (episode) => episode.step,
  Latest: (episode) => -episode.step,
};

const state = {
  step: steps.at(-1) ?? null, // null lists all steps
  prompt: null, // the `taskOf` the prompt that is being followed
  listed: [], // the episodes that pass the filters, in order
  rows: ROWS, // how many of them the list shows
  episode: null, // the open episode
  measure: "advantages", // what colours the tokens
};

// Small helpers

/** Make an element. Children that are strings become text nodes. */
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

function shape(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

function number(value, digits = 3) {
  if (value === null || value === undefined) return "none";
  const rounded = Math.abs(value) >= 10 ** digits ? Math.round(value) : Number(value.toPrecision(digits));
  const isTiny = rounded !== 0 && Math.abs(rounded) < 1e-4;
  return (isTiny ? rounded.toExponential() : String(rounded)).replace(/^-/, "−");
}

/** Parse JSON that a record holds as text. Masking a secret can break such text. */
function parsed(text, otherwise) {
  try {
    return JSON.parse(text);
  } catch {
    return otherwise;
  }
}

const signed = (value) => (value > 0 ? "+" : "") + number(value);
const count = (amount, noun) => `${amount.toLocaleString("en")} ${noun}${amount === 1 ? "" : "s"}`;
const fact = (name, value) => element("div", "", element("dt", "", name), element("dd", "", value));
const dotted = (notes) => notes.filter(Boolean).join(" · ");
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const nearest = (items, distance) => items.reduce((a, b) => (distance(b) < distance(a) ? b : a));
const callsOf = (message) =>
  parsed(message.tool_calls || "[]", []).map((call) => `${call?.name}(${JSON.stringify(call?.arguments)})`);
const textOf = (messages) =>
  messages.flatMap((each) => [each.reasoning, each.content, ...callsOf(each)]).filter(Boolean).join("\n");
const promptOf = (episode) => (episode.promptText ??= textOf(episode.prompt));
const imagesOf = (message) => (message.images ?? "").split(" ").filter((uri) => uri.startsWith("data:image/jpeg;"));
/** Two prompts with the same text are the same task only if their images are the same too. */
const taskOf = (episode) => (episode.task ??= [promptOf(episode), ...episode.prompt.flatMap(imagesOf)].join("\n"));
const searchable = (episode) => (episode.allText ??= `${promptOf(episode)}\n${textOf(episode.messages)}`.toLowerCase());
const endingOf = (ending) => ENDINGS[ending] ?? ending;

// The curves

const curveSteps = run.curves.flatMap((curve) => [curve.points[0][0], curve.points.at(-1)[0]]);
const [firstStep, lastStep] = [least([...steps, ...curveSteps]), most([...steps, ...curveSteps])];
const share = (value, low, high) => (high > low ? (value - low) / (high - low) : 0.5);

/** Draw a curve, and return a function that marks a step on it. */
function drawCurve({ name, title, points }) {
  const values = points.map(([, value]) => value);
  const [low, high] = [least(values), most(values)];
  const x = (step) => 100 * share(step, firstStep, lastStep);
  const at = ([step, value]) => `${x(step)},${100 - 100 * share(value, low, high)}`;
  const plot = shape("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title });
  const [cursor, dot] = [shape("path", { class: "cursor" }), shape("path", { class: "dot" })];
  plot.append(cursor, shape("path", { class: "curve", d: `M${points.map(at).join("L")}` }), dot);
  const [reading, place] = [element("b"), element("span")];
  const caption = element("figcaption", "", element("span", "", title), reading);
  const axis = element("div", "axis", element("span", "", `${number(low, 2)} to ${number(high, 2)}`), place);
  caption.title = name;
  $("curves").append(element("figure", "", caption, plot, axis));

  const stepAt = (event) => {
    const box = plot.getBoundingClientRect();
    return firstStep + ((event.clientX - box.left) / box.width) * (lastStep - firstStep);
  };
  plot.onpointermove = (event) => markStep(Math.round(stepAt(event)));
  plot.onpointerleave = () => markStep();
  plot.onclick = (event) => {
    const clicked = stepAt(event);
    if (steps.length) goToStep(nearest(steps, (step) => Math.abs(step - clicked)));
  };
  return (step) => {
    const point = nearest(points, ([own]) => Math.abs(own - step));
    cursor.setAttribute("d", `M${x(step)},0v100`);
    dot.setAttribute("d", `M${at(point)}h0`);
    reading.textContent = number(point[1]);
    place.textContent = `step ${point[0]}`;
  };
}

const markers = run.curves.map(drawCurve);

function markStep(step = state.episode?.step ?? state.step ?? lastStep) {
  for (const mark of markers) mark(step);
}

// The list

function goToStep(step) {
  Object.assign(state, { step, prompt: null });
  filterList();
}

function moveStep(by) {
  const step = steps[steps.indexOf(state.step ?? state.episode?.step) + by];
  if (step !== undefined) goToStep(step);
}

/** List the episodes of the open episode's prompt from all steps, or go back to that episode's step. */
function toggleFollowing() {
  if (!state.episode) return;
  if (state.prompt !== null) return goToStep(state.episode.step);
  Object.assign(state, { step: null, prompt: taskOf(state.episode) });
  for (const id of ["search", "ending", "split"]) $(id).value = "";
  filterList();
}

function filterList() {
  const { step, prompt } = state;
  const [text, ending, split] = [$("search").value.toLowerCase(), $("ending").value, $("split").value];
  const key = ORDERS[prompt === null ? $("order").value : "Earliest"];
  state.listed = episodes
    .filter((each) => (step === null || each.step === step) && (prompt === null || taskOf(each) === prompt))
    .filter((each) => (!ending || each.ending === ending) && (!split || each.split === split))
    .filter((each) => !text || searchable(each).includes(text))
    .sort((a, b) => key(a) - key(b));
  const scope = prompt !== null ? "One prompt" : step === null ? "All steps" : `Step ${step}`;
  $("scope").replaceChildren(scope, element("span", "quiet", ` · ${count(state.listed.length, "episode")}`));
  $("all-steps").ariaPressed = step === null && prompt === null;
  $("follow").ariaPressed = $("order").disabled = prompt !== null;
  $("earlier").disabled = step === steps[0];
  $("later").disabled = step === steps.at(-1);
  state.rows = ROWS;
  const place = prompt === null ? 0 : Math.max(0, state.listed.indexOf(state.episode));
  $("list").scrollTop = 0;
  open(state.listed[place] ?? null);
}

function drawRow(episode) {
  const notes = [
    state.step === null && `step ${episode.step}`,
    episode.split !== "train" && episode.split,
    count(episode.tokens.length, "token"),
    endingOf(episode.ending),
    `gap ${signed(gap(episode))}`,
  ];
  const said = textOf(episode.messages.filter((message) => message.role === "assistant"));
  const [src] = episode.prompt.flatMap(imagesOf);
  const row = element("button", "row", [
    src && Object.assign(new Image(), { src, alt: "" }),
    element("span", "quiet", element("b", "", number(episode.score)), element("span", "", dotted(notes))),
    element("span", "quiet", episode.prompt.at(-1)?.content.slice(0, 200)),
    element("span", "", said.slice(0, 200)),
  ]);
  row.ariaCurrent = episode === state.episode;
  row.onclick = () => {
    open(episode);
    $("title").scrollIntoView({ block: "nearest" }); // in a narrow window, the episode is below the list
  };
  return row;
}

function drawList() {
  const hadFocus = $("list").contains(document.activeElement);
  const place = state.listed.indexOf(state.episode);
  state.rows = Math.max(state.rows, place + 1);
  const rows = state.listed.slice(0, state.rows).map(drawRow);
  if (state.listed.length > state.rows) {
    rows.push(element("button", "", `Show more (${count(state.listed.length - state.rows, "episode")} left)`));
    rows.at(-1).onclick = () => {
      state.rows += ROWS;
      drawList();
    };
  }
  $("list").replaceChildren(...(rows.length ? rows : [element("p", "empty", "No episode matches.")]));
  if (hadFocus) rows[place]?.focus({ preventScroll: true });
}

function open(episode) {
  state.episode = episode;
  drawList();
  drawEpisode();
  markStep();
  $("chat").scrollTop = 0;
  const [row, list] = [$("list").querySelector("[aria-current=true]"), $("list")];
  if (!row) return;
  const [inner, outer] = [row.getBoundingClientRect(), list.getBoundingClientRect()];
  list.scrollTop += Math.min(0, inner.top - outer.top) + Math.max(0, inner.bottom - outer.bottom);
}

function moveEpisode(by) {
  const episode = state.listed[state.listed.indexOf(state.episode) + by];
  if (episode) open(episode);
}

// An episode

/** Return the numbers that get the strongest orange, no colour and the strongest blue. They hold for the whole step. */
function colourScale(episode, measure) {
  const peers = episodes.filter((each) => each.step === episode.step && each.split === episode.split);
  const values = Float64Array.from(peers.flatMap((each) => each[measure] ?? []).filter((x) => x !== null)).sort();
  const outliers = Math.floor(values.length / 50); // so that a few extreme tokens do not make all others pale
  const [low, high] = [values[outliers] ?? 0, values.at(-1 - outliers) ?? 0];
  if (measure === "logprobs") return [Math.min(low, -0.1), 0, 0];
  if (measure === "values") return [low, (low + high) / 2, high];
  const reach = Math.max(-low, high);
  return [-reach, 0, reach];
}

function colour(value, [low, middle, high]) {
  const [end, name] = value < middle ? [low, "--low"] : [high, "--high"];
  const strength = end === middle ? 0 : Math.min(1, (value - middle) / (end - middle));
  return `color-mix(in srgb, var(${name}) ${Math.round(100 * strength)}%, transparent)`;
}

/** Split the response into the stretches that the policy chose, and those between them, as lists of token indexes. */
function stretchesOf(episode) {
  const stretches = [];
  episode.logprobs.forEach((logprob, index) => {
    const isChosen = logprob !== null;
    if (stretches.at(-1)?.isChosen !== isChosen) stretches.push({ isChosen, indexes: [] });
    stretches.at(-1).indexes.push(index);
  });
  return stretches;
}

function drawTokens(episode, indexes, scale) {
  const tokens = indexes.map((index) => {
    const text = episode.tokens[index];
    const token = element("span", "token", text);
    token.classList.toggle("empty-token", text === "");
    token.classList.toggle("newline", /^\n+$/.test(text));
    token.dataset.index = index;
    token.style.background = colour(episode[state.measure]?.[index] ?? scale[1], scale);
    return token;
  });
  const turn = element("div", "text turn", tokens);
  turn.tabIndex = 0;
  return turn;
}

function drawCalls(message) {
  const draw = (call) => element("div", "call", element("div", "quiet", "tool call"), element("div", "text", call));
  return callsOf(message).map(draw);
}

function bubble(kind, labels, ...content) {
  const heading = element("div", "quiet", labels.map((label) => label && element("span", "", label)));
  return element("div", `message ${kind}`, heading, ...content);
}

function drawImages(message) {
  const images = imagesOf(message).map((src) => Object.assign(new Image(), { src, alt: "An image that the model saw" }));
  return images.length > 0 && element("div", "images", images);
}

function drawMessage(message, label = message.role === "text" ? "prompt" : message.role) {
  const text = element("div", "text", [message.reasoning, message.content].filter(Boolean).join("\n\n"));
  if (message.role === "tool") return bubble("result", [`result of ${message.name || "a tool"}`], drawImages(message), text);
  return bubble("", [label], drawImages(message), text, drawCalls(message));
}

function drawResponse(episode, scale) {
  const stretches = stretchesOf(episode);
  const turns = stretches.filter((stretch) => stretch.isChosen);
  const drawTurn = (turn, calls) => {
    const label = turns.length > 1 ? `policy · turn ${turn + 1}` : "policy";
    const reward = episode.turn_rewards.some(Boolean) && `reward ${signed(episode.turn_rewards[turn])}`;
    return bubble("policy", [label, reward], drawTokens(episode, turns[turn].indexes, scale), calls);
  };
  let turn = 0;
  const isAligned = episode.messages.filter((message) => message.role === "assistant").length === turns.length;
  $("raw").parentElement.hidden = !isAligned || stretches.length === turns.length;
  if (isAligned && !$("raw").checked) {
    return episode.messages.map((message) =>
      message.role === "assistant" ? drawTurn(turn++, drawCalls(message)) : drawMessage(message, "observation"),
    );
  }
  return stretches.map(({ isChosen, indexes }) => {
    const content = indexes.map((index) => episode.tokens[index]).join("");
    return isChosen ? drawTurn(turn++, []) : drawMessage({ content }, "not chosen by the policy");
  });
}

function drawFacts(episode) {
  const shown = (value) => {
    if (typeof value === "number") return number(value);
    return typeof value === "string" ? value : JSON.stringify(value);
  };
  const entries = (text) => Object.entries(parsed(text, { details: text }));
  const facts = [
    ["Score", episode.score],
    ...Object.entries(episode.rewards).map(([name, reward]) => [`Reward: ${name}`, reward]),
    ["First value → outcome", `${number(episode.start_value)} → ${number(episode.outcome)}`],
    ["Tokens", episode.tokens.length],
    ["Ending", endingOf(episode.ending)],
    ...entries(episode.info).map(([name, value]) => [`Gym: ${name}`, value]),
    ...entries(episode.extra),
  ];
  $("facts").replaceChildren(...facts.map(([name, value]) => fact(name, shown(value ?? "none"))));
}

function drawEpisode() {
  const { episode, measure } = state;
  $("tip").hidden = true;
  $("reader").firstElementChild.hidden = !episode;
  if (!episode) return $("chat").replaceChildren(element("p", "empty", "Choose another step, or clear the filters."));
  const notes = [
    episode.split === "train" ? "training" : episode.split,
    typeof episode.group === "number" && `group ${episode.group}`,
    episode.kept_as !== "sample" && `the ${episode.kept_as} of its step`,
  ];
  $("title").replaceChildren(`Step ${episode.step}`, element("span", "quiet", ` · ${dotted(notes)}`));
  drawFacts(episode);

  const scale = colourScale(episode, measure);
  for (const button of $("measures").children) button.ariaPressed = button.value === measure;
  $("low").textContent = `≤ ${number(scale[0], 2)}`;
  $("high").textContent = measure === "logprobs" ? "0" : `≥ ${number(scale[2], 2)}`;
  const stops = measure === "logprobs" ? "var(--low), transparent" : "var(--low), transparent, var(--high)";
  $("ramp").style.background = `linear-gradient(to right, ${stops})`;
  $("chat").replaceChildren(...episode.prompt.map((message) => drawMessage(message)), ...drawResponse(episode, scale));
}

/** Show the numbers of a token beside it, or with no token hide them. */
function pointAt(token) {
  document.querySelector(".pointed")?.classList.remove("pointed");
  const tip = $("tip");
  tip.hidden = !token;
  if (!token) return;
  token.classList.add("pointed");
  const [{ episode }, { index }] = [state, token.dataset];
  const rows = measures.map((measure) => fact(MEASURES[measure], number(episode[measure]?.[index], 4)));
  tip.replaceChildren(element("code", "", JSON.stringify(episode.tokens[index])), element("dl", "", rows));
  const box = token.getBoundingClientRect();
  const fitsBelow = box.bottom + tip.offsetHeight + 12 < innerHeight;
  tip.style.left = `${Math.max(4, Math.min(box.left, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${fitsBelow ? box.bottom + 6 : box.top - tip.offsetHeight - 6}px`;
}

function moveToken(turn, by) {
  const pointed = turn.querySelector(".pointed");
  const token = !pointed ? turn.firstChild : (by > 0 ? pointed.nextSibling : pointed.previousSibling) ?? pointed;
  token.scrollIntoView({ block: "nearest" });
  pointAt(token);
}

function colourBy(measure) {
  state.measure = measure;
  drawEpisode();
}

// Setting up

const measures = Object.keys(MEASURES).filter((measure) => episodes.some((episode) => episode[measure]));
for (const measure of measures) {
  const button = element("button", "", MEASURES[measure]);
  Object.assign(button, { value: measure, onclick: () => colourBy(measure) });
  $("measures").append(button);
}
for (const order of Object.keys(ORDERS)) $("order").add(new Option(order));
for (const end of distinct(episodes.map((each) => each.ending))) $("ending").add(new Option(endingOf(end), end));
for (const split of distinct(episodes.map((each) => each.split))) $("split").add(new Option(split, split));
$("split").hidden = $("split").length <= 2;

document.title = `${run.name} · episodes`;
$("name").textContent = run.name;
$("summary").textContent = `${count(episodes.length, "episode")} from ${count(steps.length, "step")}`;
$("left-out").textContent = [
  steps.length < run.steps_on_disk &&
    `This page has the episodes of ${count(steps.length, "step")}, out of ${run.steps_on_disk.toLocaleString("en")}.`,
  run.stride > 1 && `To stay small, it has only one in ${run.stride} of each step's episodes.`,
  "To choose the steps, run hf-ppo view with a flag such as --steps 100-200.",
].filter(Boolean).join(" ");
$("left-out").hidden = steps.length >= run.steps_on_disk && run.stride === 1;

for (const id of ["search", "order", "ending", "split"]) $(id).oninput = filterList;
$("earlier").onclick = () => moveStep(-1);
$("later").onclick = () => moveStep(1);
$("all-steps").onclick = () => {
  const showsAll = state.step === null && state.prompt === null;
  goToStep(showsAll ? (state.episode?.step ?? steps.at(-1)) : null);
};
$("follow").onclick = toggleFollowing;
$("raw").oninput = drawEpisode;
$("chat").onpointerover = (event) => pointAt(event.target.closest(".token"));
$("chat").onpointerleave = (event) => event.pointerType === "mouse" && pointAt(null);
$("chat").addEventListener("focusin", ({ target }) => target.matches(".turn:focus-visible") && moveToken(target, 1));
$("chat").addEventListener("focusout", () => pointAt(null));

document.onkeydown = (event) => {
  const { target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.matches("select, input[type=search]") && event.key !== "Escape") return;
  const moveSideways = target.matches(".turn") ? (by) => moveToken(target, by) : moveStep;
  const action = {
    ArrowLeft: () => moveSideways(-1),
    ArrowRight: () => moveSideways(1),
    j: () => moveEpisode(1),
    k: () => moveEpisode(-1),
    c: () => colourBy(measures[(measures.indexOf(state.measure) + 1) % measures.length]),
    f: toggleFollowing,
    Escape: () => target.blur(),
    "/": () => $("search").focus(),
  }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
};

filterList();
