// The address says what is shown: #session=ID with &seq=, &tab= and &file=, or #view=inbox. Filters go along.

const PLACE = ["session", "seq", "tab", "file", "view"];

export const address = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export const filters = () => Object.fromEntries(Object.entries(address()).filter(([name]) => !PLACE.includes(name)));

const hashOf = (fields) => `#${new URLSearchParams(Object.entries(fields).filter(([, value]) => value))}`;

/** To another place, with the same filters. */
export const linkTo = (place) => hashOf({ ...place, ...filters() });

/** To this place, but for these changes. */
export const linkWith = (changes) => hashOf({ ...address(), ...changes });

/** To this place, with these filters and no others. */
export const linkToList = (only) =>
  hashOf({ ...Object.fromEntries(PLACE.map((name) => [name, address()[name]])), ...only });

export const link = (session, seq) => linkTo({ session, seq });
