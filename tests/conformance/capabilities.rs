//! Each backend has the capabilities that the suite declares for it, and refuses the rest by name.

use sidework::{ErrorKind, Priority, Publication};

use crate::support::{Backend, Number, Seen, assert_mentions, ms, sorted};

suite! {
    any: [a_control_is_honoured_or_refused_by_name, waiting_work_outlasts_its_host_or_is_reported],
}

async fn a_control_is_honoured_or_refused_by_name(backend: &Backend) {
    let seen = Seen::new();
    let host = backend.builder().subscribe("a", seen.numbers()).start().await.unwrap();
    let event = |number| Publication::new(Number(number));
    let controls = [
        (event(0).delay(ms(1)), "`delay`"),
        (event(1).key("k"), "`key`"),
        (event(2).unique("u"), "`unique`"),
        (event(3).priority(Priority::High), "`priority`"),
    ];
    for (event, name) in controls {
        let error = host.bus().publish::<Number>(event).await.err();
        assert_eq!(error.is_none(), backend.kind.has("placement"), "{name}");
        if let Some(error) = error {
            assert_eq!((error.kind(), error.may_have_been_stored()), (ErrorKind::Invalid, false));
            assert_mentions(error, &[name]);
        }
    }
    host.bus().publish(Number(4)).await.unwrap();
    let expected = Vec::from_iter(if backend.kind.has("placement") { 0..5 } else { 4..5 });
    assert_eq!(sorted(seen.wait_for(expected.len()).await), expected);
}

async fn waiting_work_outlasts_its_host_or_is_reported(backend: &Backend) {
    let seen = Seen::new();
    let start = async || backend.builder().subscribe("a", seen.numbers()).start().await.unwrap();
    let first = start().await;
    first.pause("a").await.unwrap();
    first.bus().publish(Number(1)).await.unwrap();
    assert_eq!(first.shutdown().await.undone.len(), usize::from(!backend.is_durable()));

    let second = start().await;
    second.resume("a").await.unwrap();
    second.bus().publish(Number(2)).await.unwrap();
    let expected = if backend.is_durable() { vec![1, 2] } else { vec![2] };
    assert_eq!(sorted(seen.wait_for(expected.len()).await), expected);
}
