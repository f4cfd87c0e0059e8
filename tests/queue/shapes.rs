//! The forms of job, queue and error that must compile with no annotation.

use std::sync::Arc;

use sidework::{
    Bus, CancellationToken, Context, EnqueueError, Handle, Job, JobFailure, Queue, Settings,
};

use crate::support::*;

async fn send_email(_: &str, _: CancellationToken) -> std::io::Result<()> {
    Ok(())
}

async fn charge() -> anyhow::Result<()> {
    anyhow::bail!("declined")
}

#[apply(paused_test)]
async fn every_form_of_body_runs() -> anyhow::Result<()> {
    let host = start(Settings::new()).await;
    let (queue, to) = (host.queue(), String::from("a@example.com"));
    queue.enqueue(|_| async {}).await?;
    queue
        .enqueue(|token| async move {
            send_email(&to, token).await?;
            Ok(())
        })
        .await?;
    queue.enqueue(async |token| assert!(!token.is_cancelled())).await?;
    queue.enqueue(async |token| Ok(send_email("b@example.com", token).await?)).await?;
    queue.try_enqueue(|_| async { Ok(charge().await?) })?;
    queue.try_enqueue(|_| async { Err("a string".into()) })?;
    queue.enqueue(|_| async { panic!() }).await?;
    queue
        .enqueue(|_| async {
            loop {
                tokio::time::sleep(secs(1)).await;
            }
        })
        .await?;
    assert_counts!(host.shutdown().await.jobs, succeeded: 4, failed: 2, panicked: 1, aborted: 1);
    Ok(())
}

#[apply(paused_test)]
async fn handlers_and_services_take_the_same_forms() -> Result<(), sidework::Error> {
    let host = builder()
        .subscribe("async-closure", async |_: Arc<Number>, cx: Context| {
            send_email("a@example.com", cx.token().clone()).await?;
            Ok(())
        })
        .subscribe("panics", |_: Arc<Number>, _| async { panic!() })
        .service("async-closure", async |cx| cx.token().cancelled().await)
        .start()
        .await?;
    host.bus().publish(Number(1)).await?;
    host.queue().enqueue(|_| async {}).await?;
    assert_counts!(host.shutdown().await.deliveries, succeeded: 1, panicked: 1);
    Ok(())
}

#[apply(async_test)]
async fn a_trait_object_takes_jobs_and_closures() -> anyhow::Result<()> {
    use sidework::prelude::*;

    let host = start(Settings::new()).await;
    let queue: Arc<dyn BackgroundTaskQueue> = Arc::new(host.queue());
    queue.submit(Job::new(|_| async {})).await?;
    queue.try_submit(Job::new(|_| async {}))?;
    queue.try_enqueue(|_| async {})?;
    let shared = Arc::clone(&queue);
    tokio::spawn(async move { shared.enqueue(async |_| {}).await }).await??;
    assert_counts!(host.shutdown().await.jobs, succeeded: 4);
    assert!(queue.enqueue(|_| async {}).await.unwrap_err().is_closed());
    Ok(())
}

#[apply(async_test)]
async fn a_job_need_not_be_sync() {
    let host = start(Settings::new()).await;
    let (queue, cell) = (host.queue(), std::cell::Cell::new(1));
    let producer = async move { queue.enqueue(move |_| async move { cell.set(2) }).await };
    tokio::spawn(producer).await.unwrap().unwrap();
    assert_counts!(host.shutdown().await.jobs, succeeded: 1);
}

const _: () = {
    const fn is_error<E: std::error::Error + Send + Sync + Into<sidework::Error> + 'static>() {}
    const fn is_shared<T: Clone + Send + Sync + 'static>() {}
    is_error::<sidework::Error>();
    is_error::<EnqueueError>();
    is_error::<JobFailure>();
    is_shared::<(Queue, Bus, Handle)>();
};
