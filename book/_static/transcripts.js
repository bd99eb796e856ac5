// The transcript browser. A model's text only ever reaches the page through textContent.
document.addEventListener("DOMContentLoaded", () => {
  const home = document.getElementById("browser");
  if (!home) return;
  const { filters, rows } = JSON.parse(document.getElementById("browser-data").textContent);
  const PAGE = 20;
  const make = (parent, tag, className = "", textContent = "") =>
    parent.appendChild(Object.assign(document.createElement(tag), { className, textContent }));

  let chosen = [];
  // The label of the answers behind the count that led here, if one did.
  let counted = "";
  const form = make(home, "div", "browser-filters");
  const menus = filters.map((name, column) => {
    const menu = make(make(form, "label", "", name[0].toUpperCase() + name.slice(1)), "select");
    menu.name = name;
    menu.addEventListener("change", () => {
      chosen[column] = menu.value;
      counted = "";
      update();
    });
    return menu;
  });
  const clear = make(form, "button", "browser-button", "Clear");
  const count = make(home, "p", "browser-count");
  count.setAttribute("aria-live", "polite");
  const list = make(home, "div");
  const more = make(home, "button", "browser-button browser-more", "Show more");
  let found = [];

  const matching = (except) =>
    rows.filter((row) => chosen.every((value, n) => n === except || !value || row[n] === value));

  function show(row) {
    const [study, runs, arm, seed, step, removal, setting, label, drawnFrom, answers, prompt, ...text] = row;
    const card = make(list, "div", "browser-card");
    make(card, "p", "sweep-title", label);
    make(card, "p", "result-caption",
      `${runs}; ${study}, ${arm}, seed ${seed}, step ${step}, removal ${removal}, ${setting}. ` +
      `One of the ${drawnFrom} answers with this label, among ${answers}.`);
    make(card, "pre", "transcript prompt", prompt);
    const response = make(card, "pre", "transcript response", text[0]);
    if (text[1]) make(response, "mark", "", text[1]);
    response.append(text[2]);
  }

  const isCounted = (row) => row[filters.indexOf("label")] === counted;

  function aboutCount() {
    if (!counted) return "";
    return found.some(isCounted)
      ? `The count is of “${counted}”, and one of those answers comes first. `
      : `The count is of “${counted}”, and no answer here has that label. `;
  }

  function showMore() {
    found.slice(list.children.length, list.children.length + PAGE).forEach(show);
    count.textContent =
      `${aboutCount()}Showing ${list.children.length} of a sample of ${found.length} transcripts.`;
    more.hidden = list.children.length === found.length;
  }

  function update() {
    menus.forEach((menu, column) => {
      // A menu offers what the other filters leave, and its own choice even if that finds nothing.
      const values = new Set([chosen[column], ...matching(column).map((row) => row[column])]);
      values.delete("");
      const sorted = [...values].sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
      menu.replaceChildren(new Option("all", ""), ...sorted.map((value) => new Option(value, value)));
      menu.value = chosen[column];
    });
    const query = new URLSearchParams(filters.map((name, n) => [name, chosen[n]]).filter((x) => x[1]));
    if (counted) query.set("first", counted);
    history.replaceState(null, "", `${location.pathname}?${query}`);
    found = matching().sort((a, b) => isCounted(b) - isCounted(a));
    list.replaceChildren();
    showMore();
  }

  more.addEventListener("click", showMore);
  clear.addEventListener("click", () => {
    chosen.fill("");
    counted = "";
    update();
  });
  function readAddress() {
    const asked = new URLSearchParams(location.search);
    chosen = filters.map((name) => asked.get(name) ?? "");
    counted = asked.get("first") ?? "";
    const isFiltered = chosen.some(Boolean);
    update();
    if (isFiltered) count.scrollIntoView({ behavior: "instant" });
  }
  addEventListener("popstate", readAddress);
  readAddress();
});
