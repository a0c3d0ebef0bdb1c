"use strict";

const items = JSON.parse(document.getElementById("items").textContent);
const articles = [...document.querySelectorAll("article")];
const contourCheckbox = document.getElementById("contours");
const saveButton = document.getElementById("save");
const visibleArticles = new Set();

const listCheckboxes = (article) => [...article.querySelectorAll(".decision input")];
const getDecision = (article) => listCheckboxes(article).find((box) => box.checked)?.value ?? "";

// The key depends on the image, so that a decision never carries over to another model's mask.
function getStorageKey(item) {
  let hash = 0;
  for (const uri of item.images.rows[0]) {
    for (let index = 0; index < uri.length; index++) {
      hash = (Math.imul(hash, 31) + uri.charCodeAt(index)) | 0;
    }
  }
  return `siteadapt-review-${item.key}-${hash}`;
}

function showImages(article) {
  const { rows, stack } = items[article.dataset.index].images;
  for (const image of article.querySelectorAll("img")) {
    const { view, plain } = image.dataset;
    const uri = view ? rows[0][view] : stack[article.querySelector("[type=range]").value];
    image.src = contourCheckbox.checked && plain === undefined ? uri : `${uri}#scan`;
  }
}

function showProgress() {
  const decidedCount = articles.filter(getDecision).length;
  document.getElementById("progress").textContent = `${decidedCount} of ${items.length} marked`;
}

function accessStorage(action) {
  try {
    action(localStorage);
  } catch {
    // A browser may deny storage to a local file. Decisions then last until the page is closed.
  }
}

function formatDecisions() {
  const { column, toCorrect } = saveButton.dataset;
  const rowsByCase = new Map();
  items.forEach((item, index) => {
    const key = JSON.stringify([item.site, item.case]);
    const earlier = rowsByCase.get(key)?.[0]?.[column]; // of another model's mask
    const decision = earlier === toCorrect ? earlier : getDecision(articles[index]) || earlier;
    const addDecision = (row) => ({ ...row, label: decision && row.label, [column]: decision });
    rowsByCase.set(key, item.rows.map(addDecision));
  });
  const rows = [...rowsByCase.values()].flat();
  const columns = [...new Set(rows.flatMap(Object.keys))];
  const quoteCell = (cell) => `"${(cell ?? "").replaceAll('"', '""')}"`;
  const lines = [columns, ...rows.map((row) => columns.map((name) => row[name]))];
  return `\ufeff${lines.map((cells) => cells.map(quoteCell).join(",")).join("\n")}\n`;
}

// Decoding only the images near the viewport keeps a page of many cases fast.
const observer = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      visibleArticles[isIntersecting ? "add" : "delete"](target);
      if (isIntersecting) showImages(target);
    }
  },
  { rootMargin: "800px" },
);

articles.forEach((article, index) => {
  const checkboxes = listCheckboxes(article);
  const storageKey = getStorageKey(items[index]);
  accessStorage((storage) => {
    for (const box of checkboxes) box.checked = box.value === storage.getItem(storageKey);
  });
  article.addEventListener("input", ({ target }) => {
    if (target.type === "range") return showImages(article);
    for (const box of checkboxes) box.checked &&= box === target;
    accessStorage((storage) => storage.setItem(storageKey, getDecision(article)));
    showProgress();
  });
  article.addEventListener("click", ({ target }) => {
    if (target.matches("img")) article.classList.toggle("large");
  });
  observer.observe(article);
});

contourCheckbox.addEventListener("input", () => visibleArticles.forEach(showImages));
addEventListener("beforeprint", () => articles.forEach(showImages));
saveButton.addEventListener("click", () => {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([formatDecisions()], { type: "text/csv" }));
  link.download = "review.csv";
  link.click();
});
showProgress();
