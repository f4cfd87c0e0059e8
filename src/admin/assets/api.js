// The JSON API. The token stays in this tab, and travels only in a header.

const base = new URL('../api/', import.meta.url);
const storageKey = `sidework-token:${base.pathname}`;

export const token = {
  get: () => sessionStorage.getItem(storageKey),
  set: (value) => sessionStorage.setItem(storageKey, value),
  forget: () => sessionStorage.removeItem(storageKey),
};

async function call(url, options) {
  const headers = { 'Content-Type': 'application/json' };
  if (token.get()) headers.Authorization = `Bearer ${token.get()}`;
  const response = await fetch(url, { ...options, headers });
  const body = await response.json().catch(() => null);
  if (response.ok && body) return body;
  const error = new Error(body?.error ?? `unexpected answer (HTTP ${response.status})`);
  error.wantsToken = response.status === 401 && response.headers.get('WWW-Authenticate') === 'Bearer';
  error.isElsewhere = response.status === 421;
  throw error;
}

export const queryOf = (fields) =>
  new URLSearchParams(Object.entries(fields).filter(([, value]) => value != null));

export const get = (path, query = {}) =>
  call(new URL(`${path}?${queryOf(query)}`, base), { signal: AbortSignal.timeout(30_000) });

export const post = (path, body) =>
  call(new URL(path, base), { method: 'POST', body: JSON.stringify(body) });
