//! The kit that applications test with.

use std::sync::Arc;

use sidework::testing::Recorder;
use sidework::{Context, Dependencies, Error, Job, JobResult, Retry, Settings, Subscriber};
use tokio::time::{Instant, sleep};

use crate::support::*;

#[apply(paused_test)]
async fn a_recorder_runs_nothing_until_it_is_asked() {
    let (recorder, seen) = (Recorder::new(), Seen::new());
    recorder.queue().submit(seen.job(1).name("resize")).await.unwrap();
    recorder.queue().submit(seen.job(2).name("remind").delay(secs(3600))).await.unwrap();
    settle().await;
    assert_eq!((recorder.jobs(), seen.count()), (vec!["resize".into(), "remind".into()], 0));
    assert_counts!(recorder.run_jobs().await, succeeded: 2);
    assert_eq!((recorder.jobs().len(), seen.all()), (0, vec![1, 2]));
}

#[apply(async_test)]
async fn a_recorder_can_be_full_and_is_dropped_without_a_warning() {
    let (logs, recorder) = (Logs::text(), Recorder::with_settings(&Settings::new().capacity(1)));
    recorder.queue().try_enqueue(|_| async {}).unwrap();
    assert!(recorder.queue().try_enqueue(|_| async {}).unwrap_err().is_full());
    drop(recorder);
    assert_eq!(logs.all(), "");
}

#[apply(async_test)]
#[should_panic(expected = "the queue holds [\"resize\"]")]
async fn a_failed_assertion_lists_the_jobs() {
    let recorder = Recorder::new();
    recorder.queue().try_submit(Job::new(|_| async {}).name("resize")).unwrap();
    recorder.assert_enqueued("crop");
}

#[apply(async_test)]
#[should_panic(expected = "number 41")]
async fn a_failed_assertion_lists_the_events() {
    let recorder = Recorder::new();
    recorder.bus().publish(Number(41)).await.unwrap();
    recorder.assert_published(|number: &Number| number.0 == 42);
}

struct Adds(u32);

impl Subscriber for Adds {
    type Event = Number;
    const NAME: &'static str = "adds";

    fn build(dependencies: &Dependencies) -> Result<Self, Error> {
        dependencies.get().map(Self)
    }

    async fn handle(&self, number: Arc<Number>, cx: Context) -> JobResult {
        cx.bus().publish(Number(number.0 + self.0)).await?;
        Ok(())
    }
}

#[apply(async_test)]
async fn one_subscriber_runs_inline_and_its_follow_ups_are_recorded() {
    assert_mentions(Recorder::new().deliver_to::<Adds>(Number(1)).await.unwrap_err(), &["u32"]);
    let recorder = Recorder::new().provide(10_u32);
    recorder.deliver_to::<Adds>(Number(1)).await.unwrap();
    assert_eq!(recorder.events::<Number>(), [Arc::new(Number(11))]);
    let error = recorder.deliver(Number(1), |_, _| async { fail("smtp") }).await.unwrap_err();
    assert_eq!(error.to_string(), "smtp");
}

#[apply(paused_test)]
async fn idle_waits_for_retries_delays_and_follow_ups_but_not_for_paused_work() {
    let handler = async |_: Arc<Number>, cx: Context| {
        if cx.attempt() == 1 {
            return fail("once");
        }
        Ok(cx.queue().submit(Job::new(|_| sleep(secs(1))).delay(secs(20))).await?)
    };
    let retry = Settings::new().retry(Retry::attempts(2).backoff(secs(300), secs(300)));
    let host = builder().subscribe_with("flaky", retry, handler);
    let host = host.subscribe("paused", Seen::new().numbers()).start().await.unwrap();
    host.pause("paused").await.unwrap();
    let began = Instant::now();
    host.bus().publish(Number(1)).await.unwrap();
    host.idle().await;
    assert_eq!(began.elapsed(), secs(321));
    assert_counts!(host.queue().stats().counts, succeeded: 1);
}

#[apply(async_test)]
async fn an_event_whose_json_does_not_read_back_is_refused() {
    /// serde writes the keys as strings, and behind a tag cannot read them as numbers.
    #[derive(serde::Serialize, serde::Deserialize)]
    #[serde(tag = "type")]
    enum Stock {
        Counted { by_shelf: std::collections::BTreeMap<u32, u32> },
    }
    impl sidework::Event for Stock {
        const NAME: &'static str = "stock";
    }
    let (recorder, event) = (Recorder::new(), || Stock::Counted { by_shelf: [(1, 2)].into() });
    assert_mentions(recorder.bus().publish(event()).await.unwrap_err(), &["read back", "stock"]);
    assert_mentions(recorder.deliver(event(), async |_, _| ()).await.unwrap_err(), &["read back"]);
    assert!(recorder.events::<Stock>().is_empty());
}

#[apply(async_test)]
async fn a_recorder_keeps_the_published_values_themselves() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Cached(u8, #[serde(skip)] u32);
    impl sidework::Event for Cached {
        const NAME: &'static str = "cached";
    }
    let recorder = Recorder::new();
    recorder.bus().publish(Cached(0, 1)).await.unwrap();
    recorder.bus().publish_all([Cached(0, 2), Cached(0, 3)]).await.unwrap();
    assert_eq!(Vec::from_iter(recorder.events::<Cached>().iter().map(|it| it.1)), [1, 2, 3]);
}
