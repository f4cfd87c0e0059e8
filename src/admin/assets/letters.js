// Dead letters: grouped, searched, read, replayed and discarded.

import { get, post } from './api.js';
import { act, byId, confirmed, counted, empty, h, heading, link, localTime, relative, toast, whole } from './dom.js';

const EVENT_ID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/i;

/** Replaced on every load, so that a slow answer to an older search changes nothing. */
let shown = { filter: {}, selected: new Set() };

const redraw = () => dispatchEvent(new Event('redraw'));
// An id and a subscriber can match several letters; the cursor is this one's alone.
const filterOf = ({ id, subscriber, cursor }) => ({ id, subscriber, cursor });
const keyOf = ({ id, cursor }) => `${id} ${cursor}`;

// The list stands still until asked: rows must not move under someone who is picking them.
async function load(filter) {
  const mine = shown = { filter, selected: new Set() };
  // The chosen group's neighbours stay in view.
  const wider = filter.group == null ? filter : { ...filter, group: null, subscriber: null };
  const settle = (request, keep) =>
    request.then(keep, (error) => { mine.error = error.message; }).then(redraw);
  await Promise.all([
    settle(get('dead-letters', filter), (page) => Object.assign(mine, { letters: page.dead_letters, next: page.next, partial: page.partial })),
    settle(get('dead-letters/groups', wider), (groups) => { mine.groups = groups; }),
  ]);
}

const more = () => act(async () => {
  const mine = shown;
  const before = mine.next;
  const page = await get('dead-letters', { ...mine.filter, before });
  if (mine.next === before) Object.assign(mine, { letters: [...mine.letters, ...page.dead_letters], next: page.next });
});

async function change(verb, filters) {
  toast(`${verb}ing…`, 'busy');
  const done = await post(`dead-letters/${verb.toLowerCase()}`, { filters }).finally(() => load(shown.filter));
  const kept = done.skipped ? `; ${whole(done.skipped)} kept, having no subscriber or payload here` : '';
  return `${verb}ed ${counted(done.replayed ?? done.discarded, 'dead letter')}${kept}`;
}

function ask(verb, what) {
  const title = `${verb} ${what}?`;
  return verb === 'Replay'
    ? confirmed(title, 'Each is sent to its subscriber again.', verb, 'primary')
    : confirmed(title, 'This cannot be undone.', verb);
}

const changeSome = (verb, letters) => act(async () => {
  if (!letters.length) return null;
  const isHarmless = verb === 'Replay' && letters.length === 1;
  if (!isHarmless && !await ask(verb, counted(letters.length, 'dead letter'))) return null;
  byId('details').close();
  return change(verb, letters.map(filterOf));
});

const changeAll = (verb) => act(async () => {
  if (!shown.letters?.length) return null;
  // Nothing that has failed since the list was loaded.
  const filters = [{ ...shown.filter, until: shown.letters[0].cursor }];
  const { matched, partial } = await post(`dead-letters/${verb.toLowerCase()}`, { filters, dry_run: true });
  const what = `${partial ? 'at least ' : ''}${counted(matched, 'dead letter')}`;
  return await ask(verb, what) ? change(verb, filters) : null;
});

const selection = () => (shown.letters ?? []).filter((letter) => shown.selected.has(keyOf(letter)));

/** Indents JSON text without parsing it, which would round large numbers. */
function pretty(json) {
  let depth = 0;
  const newLine = () => `\n${'  '.repeat(Math.min(Math.max(depth, 0), 40))}`;
  const parts = json.match(/"[^"\\]*(?:\\.[^"\\]*)*"?(?:\s*:)?|\{\s*\}|\[\s*\]|[{}[\],]|[^\s"{}[\],]+/gs) ?? [];
  return parts.map((part) => {
    if (part === '{' || part === '[') { depth += 1; return part + newLine(); }
    if (part === '}' || part === ']') { depth -= 1; return newLine() + part; }
    if (part === ',') return part + newLine();
    if (part.endsWith(':')) return h('span.json-key', {}, `${part} `);
    return h(part.startsWith('"') ? 'span.json-text' : 'span.json-value', {}, part);
  });
}

async function fetchWhole(letter) {
  const page = await get('dead-letters', { ...filterOf(letter), whole: true });
  const found = page.dead_letters.find((each) => keyOf(each) === keyOf(letter));
  if (!found) throw new Error('That dead letter is gone');
  return found;
}

const download = (letter) => act(async () => {
  const href = URL.createObjectURL(new Blob([(await fetchWhole(letter)).record, '\n']));
  h('a', { href, download: `${letter.id}.jsonl` }).click();
  URL.revokeObjectURL(href);
});

function open(letter) {
  const dialog = byId('details');
  const facts = {
    Id: letter.id, Subscriber: letter.subscriber ?? 'none', Key: letter.key, Attempts: letter.attempts,
    Published: localTime(letter.published_at), Failed: localTime(letter.failed_at),
  };
  const { payload } = letter;
  const showWhole = () => act(async () => open(await fetchWhole(letter)));
  dialog.replaceChildren(
    h('div.heading', {}, h('h2', {}, letter.event), h('button.quiet', { onclick: () => dialog.close() }, 'Close')),
    h('div.body', {},
      h('dl', {}, Object.entries(facts).map(([name, value]) => value != null && [h('dt', {}, name), h('dd', {}, value)])),
      h('h3', {}, 'Error'),
      h('pre.error', {}, letter.error),
      h('h3', {}, 'Payload'),
      h('pre.payload', {}, payload == null ? 'It could not be serialized.' : payload.length > 30_000 ? payload : pretty(payload)),
      letter.payload_is_cut && h('button', { onclick: showWhole }, 'Show the whole payload')),
    h('div.actions', {},
      h('button', { onclick: () => download(letter) }, 'Download'),
      h('button.risky', { onclick: () => changeSome('Discard', [letter]) }, 'Discard'),
      h('button.primary', { onclick: () => changeSome('Replay', [letter]) }, 'Replay')));
  if (!dialog.open) dialog.showModal();
}

function checkbox(label, letters) {
  const checked = letters.length > 0 && letters.every((letter) => shown.selected.has(keyOf(letter)));
  const onchange = () => {
    for (const letter of letters) shown.selected[checked ? 'delete' : 'add'](keyOf(letter));
    redraw();
  };
  return h('label.check', {}, h('input', { type: 'checkbox', 'aria-label': label, checked, onchange }));
}

const row = (letter, now) => h('li', { 'data-key': keyOf(letter) },
  checkbox(`Select ${letter.id}`, [letter]),
  h('button.letter', { onclick: () => open(letter), 'data-row': '' },
    h('span.name', {}, letter.error.slice(0, 300)),
    h('span.note', {}, relative(letter.failed_at, now > letter.failed_at ? now : letter.failed_at)),
    h('code.faint', {}, letter.payload?.slice(0, 200)),
    h('span.note', {}, letter.subscriber ?? letter.event)));

function groupList({ groups, filter }) {
  const { text, id, event } = filter;
  const item = (name, note, count, to, isCurrent) => h('li', {},
    h('a', { href: link('dead-letters', { text, id, event, ...to }), 'aria-current': isCurrent && 'true' },
      h('span.name', {}, name), h('span.count', {}, count), h('span.note', {}, note)));
  const each = ({ subscriber, group, count }) => item(group, subscriber ?? 'no subscriber', whole(count),
    { subscriber, group }, group === filter.group && subscriber === (filter.subscriber ?? null));
  const subscriber = filter.group == null ? filter.subscriber : null;
  const total = groups ? `${whole(groups.total)}${groups.partial ? '+' : ''}` : '';
  return h('nav.card.groups', { 'aria-label': 'Errors' }, h('ul', {},
    item('All errors', subscriber, total, { subscriber }, filter.group == null),
    groups?.groups.map(each)));
}

function toolbar({ letters = [], filter }) {
  const picked = selection();
  const button = (kind, text, onclick) => h(`button.${kind}`, { onclick, disabled: !letters.length }, text);
  const scope = Object.keys(filter).length ? 'all that match' : 'all';
  return h('div.toolbar', {},
    checkbox('Select all shown', letters),
    h('span.note', {}, picked.length ? `${whole(picked.length)} selected` : `${whole(letters.length)} shown, newest first`),
    h('div.actions', {}, picked.length ? [
      button('risky', 'Discard selected', () => changeSome('Discard', picked)),
      button('primary', 'Replay selected', () => changeSome('Replay', picked)),
    ] : [
      button('risky', `Discard ${scope}`, () => changeAll('Discard')),
      button('primary', `Replay ${scope}`, () => changeAll('Replay')),
    ]));
}

function search(event) {
  event.preventDefault();
  const text = byId('search').value.trim() || null;
  const [id, words] = EVENT_ID.test(text) && shown.filter.id !== text ? [text, null] : [null, text];
  const hash = link('dead-letters', { ...shown.filter, id, text: words });
  if (hash === location.hash) load(shown.filter);
  else location.hash = hash;
}

function chips({ filter }) {
  const labels = { subscriber: 'Subscriber', event: 'Event', group: 'Error', text: 'Contains', id: 'Id' };
  return h('div.chips', {}, Object.entries(filter).map(([name, value]) =>
    h('a.chip', { href: link('dead-letters', { ...filter, [name]: null }), title: 'Remove this condition' },
      h('span.faint', {}, labels[name]), h('span.value', {}, value), '×')));
}

export const letters = {
  title: 'Dead letters',
  enter(query) {
    const known = ['subscriber', 'event', 'id', 'group', 'text'].filter((name) => name in query);
    load(Object.fromEntries(known.map((name) => [name, query[name]])));
  },
  keys: {
    x: () => document.activeElement.closest('.letters li')?.querySelector('input').click(),
    r: () => changeSome('Replay', selection()),
    d: () => changeSome('Discard', selection()),
  },
  view({ status }) {
    const { filter, letters: list, error, next, partial } = shown;
    const evicted = status.evicted_dead_letters
      ? ` ${whole(status.evicted_dead_letters)} older ones have left memory, and are in the log.` : '';
    return [
      heading('Dead letters', `Deliveries that did not succeed, grouped by error.${evicted}`,
        h('form', { role: 'search', onsubmit: search, 'data-key': `search ${filter.text ?? filter.id}` },
          h('input', {
            id: 'search', type: 'search', value: filter.text ?? filter.id, autocapitalize: 'off',
            placeholder: 'Search error, payload or id', 'aria-label': 'Search',
          }),
          h('button', { type: 'button', onclick: () => load(filter) }, 'Refresh'))),
      chips(shown),
      h('div.split', {}, groupList(shown), h('section.card', {},
        toolbar(shown),
        partial && h('p.note', {}, 'The error queue is too long to be read whole, so newer dead letters may be missing here.'),
        list?.length ? h('ul.letters', {}, list.map((letter) => row(letter, status.now)))
          : error ? empty('The dead letters cannot be read', error)
          : !list ? empty('Loading…')
          : partial ? empty('None found in the part that was read')
          : Object.keys(filter).length ? empty('None match', 'The search minds letter case.')
          : empty('No dead letters', 'Nothing waits to be looked at.'),
        next && h('button.more', { onclick: more }, 'Show older'))),
    ];
  },
};
