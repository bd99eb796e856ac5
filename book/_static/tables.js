// On a phone, a table that would scroll sideways is made compact, or else stacked.
document.addEventListener("DOMContentLoaded", () => {
  const phone = matchMedia("(max-width: 540px)");

  function fit(table) {
    table.classList.remove("compact", "stacked");
    const room = table.closest(".result-table, section").clientWidth;
    if (!phone.matches || table.scrollWidth <= room) return;
    table.classList.add("compact");
    if (table.scrollWidth <= room) return;
    const headings = [...table.querySelectorAll("thead th")].map((cell) => cell.textContent.trim());
    for (const cell of table.querySelectorAll("tbody td")) {
      if (headings[cell.cellIndex]) cell.dataset.heading = headings[cell.cellIndex];
    }
    table.classList.replace("compact", "stacked");
  }

  const fitAll = () => document.querySelectorAll(".result-table table, table.table").forEach(fit);
  fitAll();
  addEventListener("load", fitAll);
  phone.addEventListener("change", fitAll);
  // A folded table has no width until it is opened.
  document.addEventListener("toggle", fitAll, true);
});
