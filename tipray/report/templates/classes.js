
// Class names: their shortcut keys, and the search among them.

const MAX_CHOICE_COUNT = 12;
const classIndices = [...data.names.keys()].slice(0, -1);
const getClassName = (label) => data.names.at(label);
const normalizeText = (text) =>
  text.toLowerCase().normalize("NFKD").replace(/\p{M}/gu, "").replace(/[_\s]+/g, " ").trim();
const searchNames = (data.modelNames ?? classIndices.map(String)).map(normalizeText);

// Up to ten classes have a key each: their own names, if those are digits, or else their indices.
const hasDigitNames = searchNames.every((name) => /^\d$/.test(name)) && new Set(searchNames).size === searchNames.length;
const hasDigitKeys = hasDigitNames || (searchNames.length <= 10 && !searchNames.some((name) => /^\d/.test(name)));
const classKeys = hasDigitKeys ? searchNames.map((name, index) => (hasDigitNames ? name : String(index))) : [];

// Return the matching labels, the closest first, and whether the first is unambiguous.
function searchClasses(text) {
  const query = normalizeText(text);
  const EXACT_RANK_COUNT = 4;
  const getMatchRank = (label) => {
    const name = label === NO_CLASS ? getClassName(label) : searchNames[label];
    // "tiger, Panthera tigris" is an exact match for "tiger", and "tiger shark" is not.
    const synonyms = name.split(",").map((synonym) => synonym.trim());
    return [
      synonyms[0] === query || name === query,
      synonyms.includes(query),
      label === NO_CLASS && query === "none",
      label !== NO_CLASS && String(label) === query.replace(/^#/, ""),
      name.startsWith(query),
      name.includes(` ${query}`),
      normalizeText(getClassName(label)).includes(query),
    ].indexOf(true);
  };
  const matches = [...classIndices, NO_CLASS]
    .map((label) => ({ label, rank: getMatchRank(label) }))
    .filter(({ rank }) => rank >= 0)
    .sort((first, second) => first.rank - second.rank);
  const [best, second] = matches;
  return {
    labels: matches.slice(0, MAX_CHOICE_COUNT).map(({ label }) => label),
    isUnambiguous: Boolean(best) && (!second || (best.rank < EXACT_RANK_COUNT && best.rank < second.rank)),
  };
}
