//! One attempt: every call into the application's code, inside its span, with panics caught.

use std::task::{Context, Poll};

use tracing::Span;

use super::{BoxTask, Failure, JobResult, Scope, Value, catch, discard};

/// A worker keeps one of these, and uses it for one item after another.
pub(crate) struct Attempt {
    /// `None` for a service, which is an ordinary producer.
    pub(crate) scope: Option<Scope>,
    pub(crate) span: Span,
    /// Keeps the closure, so that it can be called again.
    pub(crate) repeatable: bool,
    /// Once the attempt has ended, either this is set or `failure` is.
    pub(crate) value: Option<Value>,
    pub(crate) failure: Option<Failure>,
    task: Option<BoxTask>,
}

impl Attempt {
    pub(crate) fn new() -> Self {
        Self {
            scope: None,
            span: Span::none(),
            repeatable: false,
            value: None,
            failure: None,
            task: None,
        }
    }

    /// Calls the closure, through `launch`, and polls its future for the first time.
    #[inline]
    pub(crate) fn start(
        &mut self,
        cx: &mut Context<'_>,
        launch: impl FnOnce(&mut Option<BoxTask>) -> JobResult,
    ) -> Poll<()> {
        self.step(|task, value| {
            if let Err(error) = launch(task) {
                return Poll::Ready(Err(error));
            }
            poll_task(task, value, cx)
        })
    }

    #[inline]
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.step(|task, value| poll_task(task, value, cx))
    }

    /// Drops the future where it stands.
    pub(crate) fn abort(&mut self) -> Poll<()> {
        self.step(|_, _| Poll::Ready(Err("aborted".into())))
    }

    /// The closure of a repeatable task.
    pub(crate) fn take_task(&mut self) -> Option<BoxTask> {
        self.task.take()
    }

    /// Drops all that is left of the item, so that the next one inherits nothing.
    #[inline]
    pub(crate) fn clear(&mut self) {
        if self.task.is_some() {
            let _entered = self.span.enter();
            Scope::run(self.scope, || discard(self.task.take()));
        }
        discard(self.value.take());
        self.failure = None;
        if !self.span.is_none() {
            self.span = Span::none();
        }
    }

    #[inline]
    fn step(
        &mut self,
        advance: impl FnOnce(&mut Option<BoxTask>, &mut Option<Value>) -> Poll<JobResult>,
    ) -> Poll<()> {
        let Self { scope, span, repeatable, value, failure, task } = self;
        let _entered = span.enter();
        Scope::run(*scope, || {
            match catch(|| advance(task, value).map_err(Failure::error)) {
                Ok(Poll::Pending) => return Poll::Pending,
                Ok(Poll::Ready(Ok(()))) => {}
                Ok(Poll::Ready(Err(cause))) | Err(cause) => *failure = Some(cause),
            }
            // Destructors belong to the attempt: a panic in one is its outcome.
            let cleaned = catch(|| match task {
                Some(task) if *repeatable => task.as_mut().stop(),
                _ => drop(task.take()),
            });
            if let Err(panic) = cleaned {
                *failure = Some(panic);
            }
            Poll::Ready(())
        })
    }
}

#[inline]
fn poll_task(
    task: &mut Option<BoxTask>,
    value: &mut Option<Value>,
    cx: &mut Context<'_>,
) -> Poll<JobResult> {
    task.as_mut().expect("launching leaves a task").as_mut().poll(cx, value)
}

impl Drop for Attempt {
    fn drop(&mut self) {
        self.clear();
    }
}
