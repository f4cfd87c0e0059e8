//! Holding a delivery for long, and losing the hold.

use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use sidework::Builder;
use sqlx::pool::PoolOptions;
use sqlx::{Database, Pool};

use crate::support::sql::{Act, Role, SHORT_LEASE, Task, Worker};
use crate::support::{Backend, Kind, Seen, backlog, configured, dead_letters, ms, secs};

suite! {
    sql: [
        five_leases_long_it_starts_once_with_the_pool_held_and_a_drain,
        a_stopped_process_is_fenced_out,
    ],
    server: [a_wrong_application_clock_moves_no_delay_and_no_lease],
}

/// Long enough that a busy machine misses no renewal.
const LEASE: Duration = secs(1);

async fn five_leases_long_it_starts_once_with_the_pool_held_and_a_drain(store: &Backend) {
    fn holds<Db: Database>(builder: Builder, pool: Pool<Db>, seen: Seen<()>) -> Builder {
        builder.subscribe("work", move |_: Arc<Task>, _| {
            let (pool, seen) = (pool.clone(), seen.clone());
            async move {
                let _only_connection = pool.acquire().await?;
                for _ in 0..2 {
                    seen.push(());
                    tokio::time::sleep(LEASE * 5 / 2).await;
                }
                Ok(())
            }
        })
    }
    let (builder, halves) = (configured(|config| config.store.lease = LEASE), Seen::new());
    let builder = if store.kind == Kind::Postgres {
        let pool = PoolOptions::new().max_connections(1).connect_lazy_with(store.postgres());
        holds(builder.postgres_pool(pool.clone()), pool, halves.clone())
    } else {
        let pool = PoolOptions::new().max_connections(1).connect_lazy_with(store.sqlite());
        holds(builder.sqlite_pool(pool.clone()), pool, halves.clone())
    };
    let host = builder.start().await.unwrap();
    host.bus().publish(Task(0, Act::Pass)).await.unwrap();
    halves.wait_for(1).await;
    let rival = Worker::start(Role { lease: LEASE, ..store.role("rival") }).await;
    halves.wait_for(2).await;
    assert_counts!(host.shutdown().await.deliveries, succeeded: 1);
    rival.stop();
    assert_eq!((store.notes("start").len(), store.rows("sidework_deliveries").await), (0, 0));
}

async fn a_stopped_process_is_fenced_out(store: &Backend) {
    let web = store.web().await;
    web.bus().publish_all([Task(0, Act::Hold), Task(1, Act::Hold)]).await.unwrap();
    let first = Worker::start(Role { lease: LEASE, ..store.role("first") }).await;
    store.noted("start", 2).await;

    // A process that is stopped while it writes to a SQLite file would hold up all others.
    let mut sql = store.sql().await;
    sql.run(if store.kind == Kind::Sqlite { "BEGIN IMMEDIATE" } else { "BEGIN" }).await;
    first.signal("STOP");
    let status = format!("/proc/{}/status", store.numbers("ready")[0]);
    eventually!(std::fs::read_to_string(&status).unwrap().contains("(stopped)"));
    sql.run("COMMIT").await;

    let second = Worker::start(Role { fails: true, ..store.role("second") }).await;
    store.noted("start", 4).await;
    first.signal("CONT");
    assert!(store.noted("cancelled", 2).await.iter().all(|note| note.who == "first"));
    eventually!(backlog(&web, "work").await.processes == 2);
    // Its last results are in once it has left, and they have freed nothing.
    assert!(first.stop().contains("lost its lease"));
    assert_eq!(backlog(&web, "work").await.claimed, 2);
    second.open_gate();
    dead_letters(&web, 2).await;
    assert_eq!(store.notes("start").len(), 4);
}

/// The variables with which `faketime` shifts the time of day of a process.
fn shifted(offset: &str) -> Vec<(String, String)> {
    let output =
        Command::new("faketime").args(["-m", "-f", offset, "printenv", "LD_PRELOAD"]).output();
    let library = String::from_utf8(output.expect("run .ci/postgres to install faketime").stdout);
    let library = library.unwrap();
    let env = [
        ("LD_PRELOAD", library.trim()),
        ("FAKETIME", offset),
        ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
        ("FAKETIME_FORCE_MONOTONIC_FIX", "0"),
    ];
    env.map(|(name, value)| (name.to_owned(), value.to_owned())).into()
}

async fn a_wrong_application_clock_moves_no_delay_and_no_lease(store: &Backend) {
    for (round, (own, other, skew)) in
        [("-1h", "+1h", -3600), ("+1h", "-1h", 3600)].into_iter().enumerate()
    {
        let publishes = Some((0..1, Act::Hold, Some(ms(500))));
        let role = Role { lease: LEASE, publishes, env: shifted(own), ..store.role(own) };
        let web =
            Worker::start(Role { consumes: false, name: format!("web{own}"), ..role.clone() })
                .await;
        let holder = Worker::start(Role { publishes: None, ..role }).await;
        let its_time =
            store.notes("ready").pop().unwrap().detail.parse::<i64>().unwrap() / 1_000_000;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() as i64;
        assert!((its_time - now - skew).abs() < 60, "faketime has no effect");

        let began = Instant::now();
        web.open_gate();
        store.noted("start", 2 * round + 1).await;
        assert!(began.elapsed() >= ms(500));

        // The rival's clock is two hours from the holder's. It ticks on the database's.
        let role =
            Role { lease: SHORT_LEASE, env: shifted(other), ..store.role(format!("rival{own}")) };
        let ticks = store.notes("tick").len();
        let rival = Worker::start(Role { ticks: Some(ms(300)), ..role }).await;
        let tick = store.noted("tick", ticks + 4).await.pop().unwrap().number as i64;
        assert!((tick / 1_000_000 - now).abs() < 60);
        assert_eq!(store.notes("start").len(), 2 * round + 1);
        drop(holder);
        rival.open_gate();
        store.drained().await;
        rival.stop();
    }
}
