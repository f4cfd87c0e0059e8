// Building and updating the page. Strings only ever become text, never markup.

import { queryOf } from './api.js';

export const byId = (id) => document.getElementById(id);

const SVG_TAGS = new Set(['svg', 'path', 'line']);

/** An element, from `tag.class.class`, its attributes, `on` handlers, and its children. */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split('.');
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS('http://www.w3.org/2000/svg', tag)
    : document.createElement(tag);
  if (classes.length) node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith('on') || name === 'checked') node[name] = value;
    else if (value != null && value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat(2)) {
    if (child == null || child === false) continue;
    node.append(child instanceof Node ? child : Object.assign(new Text(), { textContent: child }));
  }
  return node;
}

const keyOf = (node) => node.dataset?.key;

/** Makes `parent` hold `children`. Nodes are kept where they can be, and so are focus and clicks. */
export function patch(parent, children) {
  const keys = new Set(children.map(keyOf));
  for (const old of [...parent.children]) if (keyOf(old) && !keys.has(keyOf(old))) old.remove();
  children.forEach((wanted, index) => {
    const old = parent.childNodes[index];
    if (!old || old.nodeName !== wanted.nodeName || keyOf(old) !== keyOf(wanted)) {
      parent.insertBefore(wanted, old ?? null);
    } else if (old instanceof Text) {
      if (old.textContent !== wanted.textContent) old.textContent = wanted.textContent;
    } else {
      for (const name of old.getAttributeNames()) if (!wanted.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of wanted.attributes) {
        if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      }
      for (const name of ['onclick', 'onchange', 'onsubmit', 'onpointermove', 'onpointerleave', 'checked']) {
        if (name in old) old[name] = wanted[name];
      }
      patch(old, [...wanted.childNodes]);
    }
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

export function link(page, query = {}) {
  const text = String(queryOf(query));
  return `#/${page}${text && '?'}${text}`;
}

/** Each column is `[heading, class]`. On a phone the headings move into the cells. */
export function table(columns, rows) {
  const cell = (content, index) =>
    h('td', { class: columns[index][1], 'data-label': columns[index][0] }, content);
  return h('table', {},
    h('thead', {}, h('tr', {}, columns.map(([heading, kind]) => h('th', { class: kind, scope: 'col' }, heading)))),
    h('tbody', {}, rows.map(({ key, cells }) => h('tr', { 'data-key': key }, cells.map(cell)))));
}

export const empty = (title, text) => h('div.empty', {}, h('strong', {}, title), h('p', {}, text));

export const heading = (title, note, ...more) =>
  h('div.heading', {}, h('div', {}, h('h1', {}, title), h('p.note', {}, note)), more);

export const whole = (number) => number.toLocaleString('en');

const compact = new Intl.NumberFormat('en', { notation: 'compact', maximumSignificantDigits: 3 });
export const short = (number) => compact.format(Math.round(number * 100) / 100 || 0);

export const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? '' : 's'}`;

export function duration(seconds) {
  if (seconds === 0) return '0';
  if (seconds < 0.001) return `${short(seconds * 1e6)} µs`;
  if (seconds < 0.9995) return `${short(seconds * 1e3)} ms`;
  if (seconds < 60) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  const [large, small, size] =
    seconds < 3600 ? ['min', 's', 60] : seconds < 86400 ? ['h', 'min', 3600] : ['d', 'h', 86400];
  const rest = Math.floor((seconds % size) / { s: 1, min: 60, h: 3600 }[small]);
  return `${Math.floor(seconds / size)} ${large}${rest ? ` ${rest} ${small}` : ''}`;
}

/** By the server's clock, which `now` is from. */
export function relative(time, now) {
  const seconds = Math.round((Date.parse(time) - Date.parse(now)) / 1000);
  const text = seconds === 0 ? 'now' : seconds > 0 ? `in ${duration(seconds)}` : `${duration(-seconds)} ago`;
  return h('time', { datetime: time, title: localTime(time) }, text);
}

export const localTime = (time) =>
  new Date(time).toLocaleString(undefined, { dateStyle: 'medium', timeStyle: 'long' });

let toastTimer;
export function toast(text, kind = '') {
  Object.assign(byId('toast'), { textContent: text, className: kind });
  clearTimeout(toastTimer);
  if (kind !== 'busy') toastTimer = setTimeout(() => { byId('toast').textContent = ''; }, kind ? 12_000 : 5000);
}

export function confirmed(title, text, verb, kind = 'danger') {
  const dialog = byId('confirm');
  byId('confirm-title').textContent = title;
  byId('confirm-text').textContent = text;
  Object.assign(byId('confirm-yes'), { textContent: verb, className: kind, onclick: () => dialog.close('yes') });
  byId('confirm-no').onclick = () => dialog.close();
  dialog.returnValue = '';
  dialog.showModal();
  return new Promise((resolve) => { dialog.onclose = () => resolve(dialog.returnValue === 'yes'); });
}

/** Makes a change, shows what it says or why it failed, and has the page read again. */
export async function act(change) {
  try {
    const said = await change();
    if (said) toast(said);
  } catch (error) {
    toast(error.message, 'failed');
  }
  dispatchEvent(new Event('stale'));
}
