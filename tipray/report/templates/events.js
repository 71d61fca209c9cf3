
// The keyboard and the controls.

const LONG_NAME_LENGTH = 14;
// A class's key labels at once. The Enter that many people type after it must not label the next card.
let isEnterSuppressed = false;

function getSearchAction(key) {
  const { labels } = searchClasses(searchBox.value);
  const hasMatches = searchBox.value.trim() && labels.length;
  const moveHighlight = (index) => () => {
    if (!hasMatches) return;
    highlightedIndex = (index + labels.length) % labels.length;
    renderChoices();
  };
  return {
    Enter: () => hasMatches && highlightedIndex >= 0 && assignLabel(labels[highlightedIndex]),
    Escape: () => selectCard(getSelectedIndex()),
    ArrowDown: moveHighlight(highlightedIndex + 1),
    ArrowUp: moveHighlight(Math.max(highlightedIndex, 0) - 1),
  }[key];
}

function getGalleryAction(key, wasEnterSuppressed) {
  const { prediction, other } = getSelectedCard();
  const columnCount = getComputedStyle(getElement("cards")).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: isPastEnd ? 0 : -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[key];
  if (step !== undefined) return () => selectCard(getSelectedIndex() + step);
  if (key === "+") return openZoom;
  if (isPastEnd) return undefined;
  if (key === "Backspace" || key === "Delete") return () => assignLabel(undefined);
  if (key === "Enter" && wasEnterSuppressed) {
    return () => prediction !== undefined && showHint("That key needs no Enter. Press it again to accept.");
  }
  if (key === "Enter" || key === " ") {
    const label = key === "Enter" ? prediction : other;
    return () => label !== undefined && assignLabel(label);
  }
  if (key === "-" || classKeys.includes(key)) {
    return () => {
      assignLabel(key === "-" ? NO_CLASS : classKeys.indexOf(key));
      isEnterSuppressed = true;
    };
  }
  if (key.length === 1 || key === "Dead" || key === "Process") searchBox.focus();
  return undefined;
}

function getKeyAction(event) {
  const wasEnterSuppressed = isEnterSuppressed;
  if (!event.repeat && event.key !== "Shift") isEnterSuppressed = false;
  const hasCards = view?.cards.length && !getElement("zoom").open;
  // While the search box has the focus, editing keys edit its text, even if it is empty.
  const isSearching = event.target === searchBox;
  if (event.ctrlKey || event.metaKey) {
    return { s: saveLabels, z: hasCards && !isSearching && !event.shiftKey && undoEdit }[event.key.toLowerCase()];
  }
  if (!hasCards || event.target.closest("a, button, select, summary")) return undefined;
  return isSearching ? getSearchAction(event.key) : getGalleryAction(event.key, wasEnterSuppressed);
}

addEventListener("keydown", (event) => {
  const action = !event.isComposing && !event.altKey && getKeyAction(event);
  if (!action) return;
  event.preventDefault();
  // A key that is held down may move, but must not label a whole row of inputs.
  if (!event.repeat || event.key.startsWith("Arrow")) action();
});

searchBox.oninput = () => {
  highlightedIndex = searchClasses(searchBox.value).isUnambiguous ? 0 : -1;
  renderChoices();
};
getElement("save").onclick = getElement("save-batch").onclick = (event) => event.detail <= 1 && saveLabels();
getElement("undo").onclick = undoEdit;
getElement("clear").onclick = () => assignLabel(undefined);
getElement("first-unlabelled").onclick = () => selectCard(view.cards.findIndex(isUnlabelled));
getElement("previous-page").onclick = () => selectCard(pageStart - PAGE_SIZE);
getElement("next-page").onclick = () => selectCard(pageStart + PAGE_SIZE);
getElement("open-zoom").onclick = openZoom;
getElement("large").onclick = (event) => event.target.matches("img") && openZoom();
getElement("zoom-content").onclick = (event) => event.detail <= 1 && getElement("zoom").classList.toggle("actual-size");
getElement("close-zoom").onclick = () => getElement("zoom").close();
getElement("zoom").onclose = focusCards;
getElement("filter").onchange = ({ target }) => navigateTo([view.gallery, target.value].filter(Boolean).join("/") || "all");

addEventListener("storage", () => {
  labelStore.loadEntries();
  renderStatus();
});
addEventListener("click", (event) => {
  isEnterSuppressed = false;
  const link = event.target.closest("a[href^='#']");
  if (link) {
    event.preventDefault();
    navigateTo(link.hash.slice(1));
  } else if (view && event.detail && event.target.closest("a, button, summary") && !getElement("zoom").open) {
    focusCards();  // a clicked control keeps the focus, and would take the next keys
  }
});
addEventListener("auxclick", () => view && focusCards());
addEventListener("popstate", () => openRoute(location.hash.slice(1)));

document.body.classList.toggle("long-names", data.names.some((name) => name.length > LONG_NAME_LENGTH));
getElement("preview")?.append(...data.galleries.suspects.slice(0, 9).map((card, index) =>
  Object.assign(createCard("a", card), { href: "#suspects", onclick: () => { selectedIndices.set("suspects", index); } })));
openRoute(location.hash.slice(1));
