//! A closure and its future, in one allocation and with their types erased.

use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tokio_util::sync::CancellationToken;

use super::{JobOutput, JobResult, Value};

pub(crate) type BoxTask = Pin<Box<dyn Task>>;

pub(crate) trait Task: Send {
    /// Calls the closure.
    fn start(self: Pin<&mut Self>, token: CancellationToken);
    /// A success leaves its result in `value`.
    fn poll(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        value: &mut Option<Value>,
    ) -> Poll<JobResult>;
    /// Drops the future, and keeps a closure that can be called again.
    fn stop(self: Pin<&mut Self>);
}

pub(crate) fn once<F, Fut>(closure: F) -> BoxTask
where
    F: FnOnce(CancellationToken) -> Fut + Send + 'static,
    Fut: Future<Output: JobOutput> + Send + 'static,
{
    let mut closure = Some(closure);
    Box::pin(Stages { closure: move |token| closure.take().map(|call| call(token)), future: None })
}

pub(crate) fn repeatable<F, Fut>(closure: F) -> BoxTask
where
    F: Fn(CancellationToken) -> Fut + Send + 'static,
    Fut: Future<Output: JobOutput> + Send + 'static,
{
    Box::pin(Stages { closure: move |token| Some(closure(token)), future: None })
}

/// A task whose closure has been called already.
pub(crate) fn started(future: impl Future<Output: JobOutput> + Send + 'static) -> BoxTask {
    Box::pin(Stages { closure: |_| None, future: Some(future) })
}

pin_project! {
    struct Stages<F, Fut> {
        closure: F,
        #[pin]
        future: Option<Fut>,
    }
}

impl<F, Fut> Task for Stages<F, Fut>
where
    F: FnMut(CancellationToken) -> Option<Fut> + Send,
    Fut: Future<Output: JobOutput> + Send,
{
    fn start(self: Pin<&mut Self>, token: CancellationToken) {
        let mut this = self.project();
        this.future.set((this.closure)(token));
    }

    fn poll(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        value: &mut Option<Value>,
    ) -> Poll<JobResult> {
        let future =
            self.project().future.as_pin_mut().expect("a task is polled only once started");
        future
            .poll(cx)
            .map(|output| output.into_result().map(|result| *value = Some(Box::new(result))))
    }

    fn stop(self: Pin<&mut Self>) {
        self.project().future.set(None);
    }
}
