
// The gallery: paging, the selected card, and labelling it.

const PAGE_SIZE = 200;
const CONFLICT_REASONS = {
  superseded: "the run has since been given another label",
  unverified: "the run may since have been given another label",
  otherInput: "this id now names another input",
  otherPool: "the run's inputs have changed since",
  otherClasses: "it is for another list of classes",
  notBlind: "it was given with the prediction in view, and the input is now in a sample: label it there",
};
const searchBox = getElement("search");
const edits = [];
const selectedIndices = new Map();
let view = null;
let pageStart = null;
let highlightedIndex = -1;
// After the last card's label nothing is selected, so that one more key cannot replace that label.
let isPastEnd = false;

const getSelectedIndex = () => selectedIndices.get(view.route);
const getSelectedCard = () => view.cards[getSelectedIndex()];
const isUnlabelled = (card) => labelStore.getLabel(card) === undefined;
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function renderAnswers() {
  for (const [offset, element] of [...getElement("cards").children].entries()) {
    const card = view.cards[pageStart + offset];
    const label = labelStore.getLabel(card);
    const state = labelStore.isBlind(card) ? "given" : label === card.prediction ? "right" : "wrong";
    const mark = { given: "", right: "✓ ", wrong: "→ " }[state];
    element.lastChild.textContent = label === undefined ? "no label" : mark + getClassName(label);
    if (label === undefined) delete element.lastChild.dataset.state;
    else element.lastChild.dataset.state = state;
  }
}

function renderConflicts() {
  const { conflicts } = labelStore;
  const createButton = (text, id, isAccepted) => createElement("button", {
    onclick: (event) => {
      if (event.detail <= 1) labelStore.resolveConflict(id, isAccepted);
      renderStatus();
    },
  }, text);
  getElement("conflicts").hidden = !conflicts.size;
  getElement("conflict-count").textContent = formatCount(conflicts.size, "label");
  getElement("conflict-list").replaceChildren(...[...conflicts].slice(0, PAGE_SIZE).map(([id, { entry, status }]) => {
    const isUsable = status !== "notBlind" && status !== "otherClasses";
    const label = isUsable ? ` = ${getClassName(entry.label)}` : "";
    return createElement("li", {}, createElement("b", {}, id), `${label}: ${CONFLICT_REASONS[status]}. `,
      isUsable ? createButton("Use mine", id, true) : null, " ", createButton("Discard", id, false));
  }));
}

function renderStatus() {
  for (const badge of document.querySelectorAll("[data-progress]")) {
    const cards = data.galleries[badge.dataset.progress];
    const labelledCount = cards.length - cards.filter(isUnlabelled).length;
    badge.textContent = labelledCount && badge.dataset.progress !== "found" ? `${labelledCount} / ${cards.length}` : cards.length;
  }
  const unsavedCount = labelStore.countUnsaved();
  getElement("save").disabled = !labelStore.countExportable();
  getElement("save").textContent = unsavedCount ? `Save labels (${unsavedCount} new)` : "Save labels";
  getElement("carried").hidden = !labelStore.countWithoutCard();
  getElement("carried-count").textContent = formatCount(labelStore.countWithoutCard(), "label");
  renderConflicts();
  if (view?.cards.length) renderAnswers();
}

// Return pairs of a label and its key. With many classes, those used lately are listed.
function listChoices() {
  if (searchBox.value.trim()) {
    return searchClasses(searchBox.value).labels.map((label, index) => [label, index === highlightedIndex ? "Enter" : null]);
  }
  const { prediction, other } = getSelectedCard();
  const recent = [...new Set(edits.map((edit) => edit.label).reverse())].filter((label) => label >= 0);
  const listed = classIndices.length <= 2 * MAX_CHOICE_COUNT ? classIndices : recent.slice(0, MAX_CHOICE_COUNT / 2);
  const offered = [[prediction, "Enter"], [other, "Space"]].filter(([label]) => label !== undefined);
  return [...offered, ...listed.map((label) => [label, classKeys[label]]), [NO_CLASS, "-"]];
}

function renderChoices() {
  const buttons = listChoices().map(([label, key]) => {
    // The second click of a double click would label the next card.
    const onclick = (event) => event.detail <= 1 && assignLabel(label);
    const button = createElement("button", { title: getClassName(label), tabIndex: -1, onclick },
      createElement(label === NO_CLASS ? "i" : "span", {}, getClassName(label)), key && createElement("kbd", {}, key));
    button.classList.toggle("first", key === "Enter" || key === "Space");
    button.ariaPressed = label === labelStore.getLabel(getSelectedCard());
    return button;
  });
  getElement("choices").replaceChildren(...buttons);
  const isAmbiguous = searchBox.value.trim() && highlightedIndex < 0;
  showHint(!buttons.length ? "No class matches." : isAmbiguous ? "Several classes match: choose one with ↓, or click it." : "");
}

function showHint(text) {
  getElement("hint").textContent = text;
}

function renderPage() {
  const cards = view.cards.slice(pageStart, pageStart + PAGE_SIZE);
  getElement("cards").replaceChildren(...cards.map((card, offset) => {
    const element = createCard("div", card);
    element.append(createElement("div", { className: "answer" }));
    return Object.assign(element, { role: "option", onclick: () => selectCard(pageStart + offset), ondblclick: openZoom });
  }));
  getElement("pager").hidden = view.cards.length <= PAGE_SIZE;
  getElement("page-range").textContent = `${pageStart + 1} to ${pageStart + cards.length} of ${view.cards.length}`;
  getElement("previous-page").disabled = !pageStart;
  getElement("next-page").disabled = pageStart + PAGE_SIZE >= view.cards.length;
  renderAnswers();
}

function renderPanel() {
  const card = getSelectedCard();
  const id = card.link ? createElement("a", { href: card.link, target: "_blank", title: "Open the original", tabIndex: -1 }, card.id) : card.id;
  const details = [["id", id], ...(card.image && card.text ? [["text", card.text]] : []), ...(card.details ?? [])];
  getElement("large").replaceChildren(createPreview(card));
  getElement("details").replaceChildren(...details.flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]));
  getElement("undo").disabled = !edits.some((edit) => edit.route === view.route);
  getElement("clear").disabled = isPastEnd || labelStore.getLabel(card) === card.label;
  const remainingCount = view.cards.filter(isUnlabelled).length;
  getElement("labelling").hidden = isPastEnd;
  getElement("batch-end").hidden = !isPastEnd;
  getElement("batch-end-text").textContent = remainingCount
    ? `End of the batch. No label yet: ${formatCount(remainingCount, "input")}.`
    : `End of the batch: all ${formatCount(view.cards.length, "input")} labelled.`;
  getElement("first-unlabelled").hidden = !remainingCount;
  getElement("save-batch").disabled = !labelStore.countExportable();
  searchBox.value = "";
  renderChoices();
}

function selectCard(index, { pastEnd = false } = {}) {
  const selectedIndex = Math.max(0, Math.min(index, view.cards.length - 1));
  const start = selectedIndex - (selectedIndex % PAGE_SIZE);
  selectedIndices.set(view.route, selectedIndex);
  isPastEnd = pastEnd;
  if (start !== pageStart) {
    pageStart = start;
    renderPage();
  }
  getElement("cards").querySelector("[aria-selected=true]")?.setAttribute("aria-selected", false);
  const element = getElement("cards").children[selectedIndex - pageStart];
  element.ariaSelected = !isPastEnd;
  element.scrollIntoView({ block: "nearest" });
  renderPanel();
  focusCards();
}

function focusCards() {
  getElement("cards").focus({ preventScroll: true });
}

function storeLabel(card, label) {
  labelStore.setLabel(card, label);
  getElement("saved").hidden = true;
  renderStatus();
}

// Label the selected card and advance or, for an undefined `label`, clear it.
function assignLabel(label) {
  if (isPastEnd) return;
  const [index, card] = [getSelectedIndex(), getSelectedCard()];
  edits.push({ route: view.route, index, previousLabel: labelStore.getLabel(card), label });
  storeLabel(card, label);
  const nextIndex = index + (label !== undefined);
  selectCard(nextIndex, { pastEnd: nextIndex === view.cards.length });
}

function undoEdit() {
  const editIndex = edits.findLastIndex((edit) => edit.route === view.route);
  if (editIndex < 0) return;
  const [{ index, previousLabel }] = edits.splice(editIndex, 1);
  storeLabel(view.cards[index], previousLabel);
  selectCard(index);
}

function saveLabels() {
  if (!labelStore.countExportable()) return;
  getElement("saved-name").textContent = `~/Downloads/${labelStore.saveCsv()}`;
  getElement("saved-count").textContent = formatCount(labelStore.countExportable(), "label");
  getElement("saved").hidden = false;
  renderStatus();
  if (view) focusCards();
}

function openZoom() {
  getElement("zoom-content").replaceChildren(createPreview(getSelectedCard(), { prefersOriginal: true }));
  getElement("zoom").classList.remove("actual-size");
  getElement("zoom").showModal();
}

function openRoute(route) {
  view = createView(route);
  pageStart = null;
  getElement("overview-page").hidden = Boolean(view);
  getElement("gallery-page").hidden = !view;
  const tabHash = view ? `#${view.gallery ?? "all"}` : "#overview";
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.hash === tabHash ? "page" : null;
  scrollTo(0, 0);
  getElement("cards").replaceChildren();
  if (view) {
    for (const about of document.querySelectorAll("[data-about]")) about.hidden = about.dataset.about !== view.route;
    getElement("view-title").textContent = view.filter ? `${view.title} ${formatCount(view.cards.length, "input")} shown. ${view.order}` : "";
    getElement("filter").hidden = view.gallery === "sample";
    getElement("filter").value = view.filter === "all" ? "" : view.filter;
    getElement("panel").hidden = !view.cards.length;
    getElement("pager").hidden = true;
    if (view.cards.length) selectCard(getSelectedIndex() ?? view.cards.findIndex(isUnlabelled));
  }
  renderStatus();
}

function navigateTo(route) {
  // In a notebook's frame the address is the notebook's.
  if (location.protocol !== "about:" && location.hash !== `#${route}`) history.pushState(null, "", `#${route}`);
  openRoute(route);
}
