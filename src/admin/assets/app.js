// The frame: signing in, pages, polling and the keyboard.

import { get, token } from './api.js';
import { WINDOW } from './charts.js';
import { byId, h, link, patch, short } from './dom.js';
import { letters } from './letters.js';
import { overview } from './overview.js';
import { running, schedules } from './work.js';

const POLL = 2000;
const pages = new Map(Object.entries({ overview, running, schedules, 'dead-letters': letters }));
const main = document.querySelector('main');
const state = { name: 'overview', query: {}, status: null, history: [], offline: null };
const page = () => pages.get(state.name);

function draw() {
  const { status, offline } = state;
  const problems = [offline, ...new Set([...status?.problems ?? [], status?.store_error])].filter(Boolean);
  const warnings = (status?.warnings ?? []).map((warning) => h('li.warning', {}, warning));
  patch(byId('problems'), [...problems.map((problem) => h('li', {}, problem)), ...warnings]);
  const [health, kind] = offline ? ['Offline', 'bad'] : problems.length ? ['Not ready', 'warn'] : ['Live', 'good'];
  patch(byId('health'), [new Text(health)]);
  byId('health').className = `pill ${kind}`;
  if (!status) return;
  const busy = status.lines.reduce((total, line) => total + (line.local?.running ?? 0), 0);
  byId('running-count').textContent = busy ? short(busy) : '';
  byId('dead-count').textContent = status.dead_letters ? short(status.dead_letters) : '';
  const hadFocus = main.contains(document.activeElement);
  patch(main, page().view(state));
  // What had the focus may have gone, and the keyboard would start again from the top.
  if (hadFocus && !main.contains(document.activeElement)) main.focus({ preventScroll: true });
}

function show(isSignedIn) {
  byId('app').hidden = !isSignedIn;
  byId('sign-in').hidden = isSignedIn;
  byId('sign-out').hidden = !token.get();
}

let timer;
let lastRefresh = 0;

async function refresh() {
  clearTimeout(timer);
  const mine = ++lastRefresh;
  const after = state.history.at(-1)?.at ?? 0;
  try {
    const [status, samples] = await Promise.all([get('status'), get('history', { after }), page().poll?.()]);
    if (mine !== lastRefresh) return;
    const history = [...state.history, ...samples];
    Object.assign(state, { status, offline: null, history: history.filter(({ at }) => at >= history.at(-1).at - WINDOW) });
  } catch (error) {
    if (mine !== lastRefresh) return;
    if (error.wantsToken) return askForToken();
    state.offline = `The service does not answer, so these figures are old: ${error.message}`;
  }
  show(true);
  draw();
  // A tab that nobody sees costs nothing.
  timer = setTimeout(() => document.hidden || refresh(), POLL);
}

function askForToken() {
  byId('sign-in-error').textContent = token.get() ? 'That token is wrong.' : '';
  token.forget();
  show(false);
  byId('token').focus();
}

function navigate() {
  const [, name, query] = location.hash.match(/^#\/([^?]*)\??(.*)/) ?? [];
  state.name = pages.has(name) ? name : 'overview';
  state.query = Object.fromEntries(new URLSearchParams(query));
  document.title = `${page().title} · sidework`;
  for (const tab of document.querySelectorAll('header nav a')) {
    tab.ariaCurrent = tab.hash === link(state.name) ? 'page' : null;
  }
  page().enter?.(state.query);
  if (state.status) draw();
  refresh();
}

/** At once, so that the next key already finds the new page. */
function go(name) {
  history.pushState(null, '', link(name));
  navigate();
}

function moveFocus(step) {
  const rows = [...main.querySelectorAll('[data-row]')];
  const at = rows.findIndex((row) => row.closest('tr, li').contains(document.activeElement));
  rows[Math.min(Math.max(at + step, 0), rows.length - 1)]?.focus();
}

const keys = {
  ...Object.fromEntries([...pages.keys()].map((name, index) => [index + 1, () => go(name)])),
  '/': () => {
    if (page() !== letters) go('dead-letters');
    byId('search')?.focus();
    byId('search')?.select();
  },
  j: () => moveFocus(1),
  k: () => moveFocus(-1),
  '?': () => byId('keys').showModal(),
};

addEventListener('keydown', (event) => {
  const isTyping = event.target.matches('input:not([type=checkbox])');
  const isModified = event.ctrlKey || event.metaKey || event.altKey;
  if (isTyping || isModified || byId('app').hidden || document.querySelector('dialog[open]')) return;
  const action = page().keys?.[event.key] ?? keys[event.key];
  if (!action) return;
  event.preventDefault();
  action();
});

byId('sign-in').onsubmit = (event) => {
  event.preventDefault();
  // Anything else could not be sent in a header, and is a wrong token in any case.
  token.set(byId('token').value.trim().replace(/[^!-~]/g, '?'));
  byId('token').value = '';
  navigate();
};
byId('sign-out').onclick = () => {
  token.forget();
  location.reload();
};

const root = document.documentElement;
root.dataset.theme = localStorage.getItem('sidework-theme') ?? '';
byId('theme').onclick = () => {
  const preferred = matchMedia('(prefers-color-scheme: dark)').matches ? 'dark' : 'light';
  root.dataset.theme = (root.dataset.theme || preferred) === 'dark' ? 'light' : 'dark';
  localStorage.setItem('sidework-theme', root.dataset.theme);
};
byId('show-keys').onclick = keys['?'];
byId('hide-keys').onclick = () => byId('keys').close();

addEventListener('hashchange', navigate);
addEventListener('redraw', draw);
addEventListener('stale', refresh);
document.addEventListener('visibilitychange', () => document.hidden || refresh());
navigate();
