// Class search. The class that the API would resolve the query to ranks first.

// Matches the API's normalization, which ignores case, underscores and repeated whitespace.
const normalizeName = (text) =>
  text.normalize("NFKC").toUpperCase().toLowerCase().replace(/[_\s]+/g, " ").trim();
// These two also remove accents and punctuation.
const splitWords = (text) =>
  normalizeName(text).normalize("NFKD").replace(/\p{M}/gu, "").split(/[^\p{L}\p{N}]+/u);
const toFuzzyKey = (text) => splitWords(text).join("");

// Returns two functions from a query to class IDs. `search` returns all matches, best first.
// `lookUp` returns the matches under the API's rules; more than one means the query is ambiguous.
export function indexClasses(names) {
  const entries = names.map((name, id) => ({
    id,
    fullName: normalizeName(name),
    synonyms: name.split(",").map(normalizeName),
    fuzzyKeys: name.split(/[,/]/).map(toFuzzyKey),
    words: splitWords(name),
  }));
  const findIds = (predicate) => entries.filter(predicate).map((entry) => entry.id);
  const getApiPredicates = (query) => [
    (entry) => entry.fullName === query,
    (entry) => entry.synonyms[0] === query,
    (entry) => entry.synonyms.includes(query),
    (entry) => /^[0-9]+$/.test(query) && entry.id === Number(query),
  ];

  function search(text) {
    const query = normalizeName(text);
    if (!query) return entries.map((entry) => entry.id);
    const queryKey = toFuzzyKey(text);
    const stems = [queryKey, queryKey.replace(/s$/, ""), queryKey.replace(/es$/, "")].filter(Boolean);
    const predicates = [
      ...getApiPredicates(query),
      (entry) => stems.some((stem) => entry.fuzzyKeys.includes(stem)),
      (entry) => stems.some((stem) => entry.words.includes(stem)),
      (entry) => entry.fullName.includes(query),
      (entry) => queryKey && entry.fuzzyKeys.some((key) => key.includes(queryKey)),
    ];
    return [...new Set(predicates.flatMap(findIds))];
  }

  const lookUp = (text) =>
    getApiPredicates(normalizeName(text)).map(findIds).find((ids) => ids.length) ?? [];
  return { search, lookUp };
}
