// What runs now, and what is scheduled.

import { get, post } from './api.js';
import { act, confirmed, duration, empty, h, heading, link, localTime, relative, table, whole } from './dom.js';
import { deadLink, pauseButton, stateOf } from './overview.js';

let latest = null;

/** Behind one address, a request may reach another process than the one that listed the work. */
async function postToOwner(body, triesLeft = 20) {
  try {
    return await post('cancel', body);
  } catch (error) {
    if (error.isElsewhere && triesLeft > 1) return postToOwner(body, triesLeft - 1);
    throw error;
  }
}

const cancel = ({ name, id, work }) => act(async () => {
  const text = `The token of ${work} is cancelled. A cancelled delivery becomes a dead letter; a job is gone.`;
  if (!await confirmed('Cancel this work?', text, 'Cancel work')) return null;
  return (await postToOwner({ name, id })).cancelled ? `Cancelled ${work}` : 'It had ended already';
});

export const running = {
  title: 'Running',
  enter() { latest = null; },
  async poll() { latest = await get('running'); },
  view() {
    const rows = latest?.running.map((each) => ({
      key: `${each.name} ${each.id}`,
      cells: [
        h('code', {}, each.work),
        h('a', { href: link('overview', { name: each.name }) }, each.name),
        whole(each.attempt),
        duration(each.seconds),
        h('button', { onclick: () => cancel(each), 'aria-label': `Cancel ${each.work}`, 'data-row': '' }, 'Cancel'),
      ],
    }));
    const cut = rows?.length < latest?.total ? ` These are ${rows.length} of ${whole(latest.total)}.` : '';
    const columns = [['Work', 'lead'], ['In'], ['Attempt', 'number'], ['Running for', 'number'], ['', 'buttons']];
    return [
      heading('Running', `Work in this process, longest first.${cut}`),
      h('section.card', {}, rows?.length ? table(columns, rows)
        : rows ? empty('Nothing is running here', 'Work in other processes shows on their own dashboards.')
        : empty('Loading…')),
    ];
  },
};

export const schedules = {
  title: 'Schedules',
  view({ status }) {
    const rows = status.lines.filter((line) => line.kind === 'schedule').map((line) => ({
      key: line.name,
      cells: [
        h('a.name', { href: link('overview', { name: line.name }), 'data-row': '' }, line.name),
        stateOf(line),
        h('code', {}, line.schedule),
        line.next_run ? [relative(line.next_run, status.now), h('span.note', {}, localTime(line.next_run))] : '–',
        line.local ? whole(line.local.counts.succeeded) : '–',
        deadLink(line),
        pauseButton(line),
      ],
    }));
    const columns = [
      ['Name', 'lead'], ['State', 'state'], ['Rule', 'wide'], ['Next run', 'wide'],
      ['Succeeded here', 'number'], ['Dead', 'number'], ['', 'buttons'],
    ];
    return [
      heading('Schedules', 'Intervals and cron lines, with their next run.'),
      h('section.card', {}, rows.length ? table(columns, rows) : empty('No schedules', 'Add one with Builder::schedule.')),
    ];
  },
};
