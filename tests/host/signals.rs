//! Signals, sent to real processes.

use std::future::pending;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use sidework::{Builder, Config, Host, Job, LogConfig, ServiceContext};

use crate::support::*;

const SIGTERM: i32 = 15;
const NEVER: Duration = secs(3600);

fn host(drain_timeout: Duration, cancel_timeout: Duration) -> Builder {
    LogConfig::default().init().unwrap();
    let mut config = Config::default();
    config.queue.workers = 2;
    (config.shutdown.drain_timeout, config.shutdown.cancel_timeout) =
        (drain_timeout, cancel_timeout);
    Host::builder().config(config)
}

async fn ready_until_stopped(cx: &ServiceContext) {
    println!("ready");
    cx.token().cancelled().await;
    println!("stopping");
}

#[apply(sync_test)]
fn sigterm_and_ctrl_c_drain_and_exit_with_status_0() {
    let role = || {
        let host = host(NEVER, NEVER).service("web", async |cx| {
            let gate = Gate::default();
            (0..50).try_for_each(|_| cx.queue().try_submit(gate.job()))?;
            ready_until_stopped(&cx).await;
            gate.open();
            Ok(cx.queue().enqueue(|_| async {}).await?)
        });
        assert_counts!(block_on(host.run()).unwrap().jobs, succeeded: 51);
    };
    for signal in ["TERM", "INT"] {
        let mut child = Child::spawn(role);
        child.wait_for("ready");
        child.signal(signal);
        child.succeeds();
    }
}

#[apply(sync_test)]
fn a_second_signal_cancels_and_a_third_aborts() {
    let mut child = Child::spawn(|| {
        let host = host(NEVER, NEVER).service("web", async |cx| {
            cx.queue().try_enqueue(|_| pending::<()>()).unwrap();
            cx.queue().try_enqueue(|token| token.cancelled_owned()).unwrap();
            cx.queue().try_enqueue(|_| async {}).unwrap();
            eventually!(cx.queue().stats().running == 2);
            ready_until_stopped(&cx).await;
        });
        let report = block_on(host.run()).unwrap();
        assert_counts!(report.jobs, cancelled: 1, aborted: 1, never_started: 1);
    });
    for (cue, signal) in [("ready", "TERM"), ("stopping", "INT"), ("job cancelled", "TERM")] {
        child.wait_for(cue);
        child.signal(signal);
    }
    child.succeeds();
}

#[apply(sync_test)]
fn a_blocked_thread_delays_no_signal_and_a_later_one_ends_the_process() {
    let mut child = Child::spawn(|| {
        let blocks = Job::new(|_| async {
            tokio::time::sleep(ms(1)).await;
            println!("ready");
            loop {
                std::thread::park();
            }
        });
        let host = host(ms(20), ms(20))
            .service("web", async |cx| Ok(cx.queue().submit(blocks.name("blocks")).await?))
            .service("deaf", |_| pending::<()>());
        block_on(async { println!("returned {}", host.run().await.unwrap().jobs) });
    });
    child.wait_for("ready");
    child.signal("TERM");
    child.wait_for("returned 1 accepted");
    child.signal("TERM");
    let output = child.finish();
    assert_eq!(output.status.signal(), Some(SIGTERM));
    assert_mentions(output.stdout, &["1 aborted: 1 × \"blocks\"", "service \"deaf\""]);
}

#[apply(sync_test)]
fn a_signal_during_start_up_is_kept_and_ends_a_hanging_connection() {
    let mut child = Child::spawn(|| {
        let host = host(ms(20), ms(20))
            .provide_with(|handle| {
                handle.queue().try_enqueue(|_| async {}).unwrap();
                println!("starting");
                Child::wait_for_parent();
            })
            .service("connects", |_| pending::<()>());
        let report = block_on(host.run()).unwrap();
        assert_eq!((report.jobs.accepted, ended(report.jobs)), (1, 1));
    });
    child.wait_for("starting");
    child.signal("TERM");
    child.release();
    child.succeeds();
}

#[apply(sync_test)]
fn start_leaves_signals_alone() {
    let role = async {
        let _host = Host::builder().start().await.unwrap();
        println!("ready");
        pending::<()>().await;
    };
    let mut child = Child::spawn(|| block_on(role));
    child.wait_for("ready");
    child.signal("TERM");
    assert_eq!(child.finish().status.signal(), Some(SIGTERM));
}

#[apply(sync_test)]
fn shutdown_signal_registers_when_called_and_not_when_polled() {
    let role = async {
        let signal = sidework::shutdown_signal();
        println!("ready");
        Child::wait_for_parent();
        signal.await;
    };
    let mut child = Child::spawn(|| block_on(role));
    child.wait_for("ready");
    child.signal("TERM");
    child.release();
    child.succeeds();
}

#[apply(sync_test)]
fn a_second_run_in_one_process_handles_signals_again() {
    let role = async {
        for round in 1..=2 {
            let host = Host::builder().service("web", async move |_| println!("ready {round}"));
            host.run().await.unwrap();
        }
    };
    let mut child = Child::spawn(|| block_on(role));
    for cue in ["ready 1", "ready 2"] {
        child.wait_for(cue);
        child.signal("TERM");
    }
    child.succeeds();
}
