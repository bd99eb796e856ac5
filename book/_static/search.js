// Changes to Sphinx's search, which is loaded only on the page of results.
document.addEventListener("DOMContentLoaded", () => {
  if (typeof Search === "undefined") return;
  const stemmer = new Stemmer();
  const stems = (text) => splitQuery(text.toLowerCase()).map((word) => stemmer.stemWord(word));
  const asked = stems(new URLSearchParams(location.search).get("q") ?? "");

  // Sphinx scores a page by its best word alone. A title that holds more of the query comes first.
  Scorer.score = ([, title, , , score]) => {
    const inTitle = asked.filter((word) => stems(title).includes(word));
    return score + (Scorer.title * inTitle.length) / asked.length;
  };

  // A result's summary is taken from the page's prose.
  const NOT_PROSE = ".cell, .highlight, table, .notebook-link, .headerlink, script, style";
  Search.htmlToText = (html, anchor) => {
    const article = new DOMParser().parseFromString(html, "text/html").querySelector("article");
    article.querySelectorAll(NOT_PROSE).forEach((part) => part.remove());
    return ((anchor && article.querySelector(anchor)) || article).textContent;
  };
});
