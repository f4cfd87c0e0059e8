//! One attempt: every call into the application's code, inside its span, with panics caught.

use std::task::{Context, Poll};

use tracing::Span;

use super::{BoxTask, Failure, JobError, Scope, Value, catch, discard};

pub(crate) type AttemptResult = Result<Value, Failure>;

pub(crate) struct Attempt {
    task: Option<BoxTask>,
    scope: Option<Scope>,
    span: Span,
    repeatable: bool,
}

impl Attempt {
    /// A `repeatable` task outlives a failure, so that it can be started again. A service has no
    /// `scope`: it is an ordinary producer.
    #[inline]
    pub(crate) fn new(scope: Option<Scope>, span: Span, repeatable: bool) -> Self {
        Self { task: None, scope, span, repeatable }
    }

    /// Calls the closure, through `launch`, and polls its future for the first time.
    #[inline]
    pub(crate) fn start(
        &mut self,
        cx: &mut Context<'_>,
        launch: impl FnOnce(&mut Option<BoxTask>) -> Result<(), JobError>,
    ) -> Poll<AttemptResult> {
        self.step(|task| match launch(task) {
            Ok(()) => poll_task(task, cx),
            Err(error) => Poll::Ready(Err(error)),
        })
    }

    #[inline]
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<AttemptResult> {
        self.step(|task| poll_task(task, cx))
    }

    /// Drops the future where it stands.
    pub(crate) fn abort(&mut self) -> Poll<AttemptResult> {
        self.step(|_| Poll::Ready(Err("aborted".into())))
    }

    pub(crate) fn span(&self) -> &Span {
        &self.span
    }

    /// The closure of a repeatable task that failed.
    pub(crate) fn take_task(&mut self) -> Option<BoxTask> {
        self.task.take()
    }

    #[inline]
    fn step(
        &mut self,
        advance: impl FnOnce(&mut Option<BoxTask>) -> Poll<Result<Value, JobError>>,
    ) -> Poll<AttemptResult> {
        let Self { task, scope, span, repeatable } = self;
        let _entered = span.enter();
        Scope::run(*scope, || {
            let result = match catch(|| advance(task)) {
                Ok(Poll::Pending) => return Poll::Pending,
                Ok(Poll::Ready(result)) => result.map_err(Failure::error),
                Err(panic) => Err(panic),
            };
            // Destructors belong to the attempt: a panic in one is its outcome.
            let cleaned = catch(|| match task {
                Some(task) if *repeatable => task.as_mut().stop(),
                _ => drop(task.take()),
            });
            Poll::Ready(match cleaned {
                Ok(()) => result,
                Err(panic) => {
                    discard(result);
                    Err(panic)
                }
            })
        })
    }
}

#[inline]
fn poll_task(task: &mut Option<BoxTask>, cx: &mut Context<'_>) -> Poll<Result<Value, JobError>> {
    task.as_mut().expect("launching leaves a task").as_mut().poll(cx)
}

impl Drop for Attempt {
    #[inline]
    fn drop(&mut self) {
        if let Some(task) = self.task.take() {
            let _entered = self.span.enter();
            Scope::run(self.scope, || discard(task));
        }
    }
}
