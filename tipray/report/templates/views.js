
// The lists of cards that the page can show, and their elements. Users' text only becomes text nodes.

const RANK_ORDER = "Sorted by rank, the likeliest error first, with the run's labelled inputs last.";
const GROUP_ORDER = "Sorted with the most typical first, and the run's labelled inputs last.";
const rankedCards = [data.galleries.suspects, data.galleries.examples, data.galleries.found]
  .flat().sort((first, second) => first.rank - second.rank);
const cardsByRank = new Map(rankedCards.map((card) => [card.rank, card]));

// A route is a gallery, such as "found", or a filter: "class-3", "confusion-3-5" or "slice-1".
// "found/class-3" filters one gallery. Return null for any other route.
function createView(route) {
  const [first, second] = route.split("/");
  const gallery = ["suspects", "sample", "found"].includes(first) ? first : null;
  const filter = (gallery ? second : first) ?? "";
  if (gallery && (!filter || gallery === "sample")) {
    return data.galleries[gallery].length ? { route: gallery, gallery, filter: "", cards: data.galleries[gallery] } : null;
  }
  const selection = applyFilter(filter);
  if (!selection) return null;
  const members = gallery && new Set(data.galleries[gallery]);
  const cards = selection.cards.filter((card) => !members || members.has(card))
    .sort((first, second) => (first.label !== undefined) - (second.label !== undefined));
  return { ...selection, route, gallery, filter, cards };
}

function applyFilter(filter) {
  if (filter === "all") return { title: "Every input in this report, except the sample.", order: RANK_ORDER, cards: rankedCards };
  if (Object.hasOwn(data.groups, filter)) {
    const { title, ranks } = data.groups[filter];
    return { title: `${title}.`, order: GROUP_ORDER, cards: ranks.map((rank) => cardsByRank.get(rank)) };
  }
  const match = /^(?:class-(\d+)|confusion-(\d+)-(-?\d+))$/.exec(filter);
  const prediction = Number(match?.[1] ?? match?.[2]);
  if (!(prediction < classIndices.length)) return null;
  const cards = rankedCards.filter((card) => card.prediction === prediction);
  if (match[1]) return { title: `Predicted ${getClassName(prediction)}.`, order: RANK_ORDER, cards };
  const other = Number(match[3]);
  return {
    title: `Predicted ${getClassName(prediction)}, and labelled or suggested ${getClassName(other)}.`,
    order: RANK_ORDER,
    cards: cards.filter((card) => (card.label ?? card.other) === other),
  };
}

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter((child) => child != null));
  return element;
}

// An original is loaded only from the local disk, so that the page makes no network request.
function createPreview(card, { prefersOriginal = false } = {}) {
  const original = location.protocol === "file:" && !card.problem ? card.link : undefined;
  const source = prefersOriginal ? original ?? card.image : card.image ?? original;
  if (source) {
    const image = createElement("img", { loading: "lazy", src: source, alt: card.id });
    if (source === original) image.onerror = () => image.replaceWith(createPreview({ ...card, link: undefined }));
    return image;
  }
  if (card.text) return createElement("p", { className: "prose", dir: "auto" }, card.text);
  const problem = card.problem && createElement("span", { className: "muted" }, `: ${card.problem}`);
  return createElement("p", { className: "plain" }, createElement("b", {}, card.id), problem);
}

function formatScore(card) {
  if (data.isProbability) return `${Math.min(Math.round(100 * card.score), 99)}% wrong`;
  return `score ${+card.score.toPrecision(3)}`;
}

function createCard(tag, card) {
  const createRow = (left, right) => createElement("div", { className: "row", title: right },
    createElement("span", { className: "muted" }, left), createElement("span", {}, right));
  const element = createElement(tag, { className: "card" }, createPreview(card));
  if (labelStore.isBlind(card)) return element;
  if (card.duplicates) {
    const title = `Stands for ${card.duplicates + 1} near-duplicates. A label applies to this one only.`;
    element.append(createElement("span", { className: "copies", title }, `×${card.duplicates + 1}`));
  }
  element.append(createRow(`#${card.rank.toLocaleString("en")}`, formatScore(card)), createRow("predicted", getClassName(card.prediction)));
  if (card.other !== undefined) element.append(createRow("suggested", getClassName(card.other)));
  return element;
}
