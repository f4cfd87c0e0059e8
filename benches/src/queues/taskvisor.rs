//! taskvisor, with no event subscribers and no watched outcomes.

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use anyhow::Result;
use taskvisor::{
    BackoffPolicy, ControllerConfig, ControllerSpec, Supervisor, SupervisorConfig,
    SupervisorHandle, TaskError, TaskFn, TaskSpec,
};

use super::{ATTEMPTS, Control, FlakyJob, JobQueue, Setup, TIMEOUT, run_holding};
use crate::contender::Role;
use crate::work::{Stop, Work};

#[derive(Clone)]
pub struct Taskvisor {
    supervisor: SupervisorHandle,
    control: Option<Control>,
}

impl JobQueue for Taskvisor {
    const NAME: &'static str = "taskvisor";
    const ROLE: Role = Role::Peer;

    async fn start(setup: Setup) -> Result<(Self, Stop)> {
        // Ownership is the one limit that makes a producer wait. The others refuse work, so they
        // are lifted, or set where it keeps them from being reached.
        let accepted = setup.capacity + setup.workers;
        let config = SupervisorConfig::default()
            .with_max_concurrent(NonZeroUsize::new(setup.workers))
            .with_ownership_capacity(NonZeroUsize::new(accepted))
            .with_max_registered_tasks(None);
        let mut builder = Supervisor::builder(config);
        if let Some(Control::Keys(_)) = setup.control {
            let controller = ControllerConfig::try_new(accepted, accepted)?
                .with_max_controller_slots(None)
                .with_max_total_pending(None);
            builder = builder.with_controller(controller);
        }

        let supervisor = builder.try_build()?.serve()?;
        let queue = Self { supervisor: supervisor.clone(), control: setup.control };
        Ok((queue, Box::pin(async move { Ok(supervisor.shutdown().await?) })))
    }

    async fn enqueue(&self, work: &'static Work, serial: u64) -> Result<()> {
        // Tasks that are registered together must differ in name.
        let name = serial.to_string();
        let spec = match self.control {
            None => plain(name, work),
            Some(Control::Timeout) => plain(name, work).with_timeout(TIMEOUT),
            Some(Control::Retries) => flaky(name, work),
            Some(Control::Keys(keys)) => {
                let key = (serial % keys).to_string();
                let spec = ControllerSpec::queue(plain(name, work)).with_slot(key);
                self.supervisor.submit(spec).execute().await?;
                return Ok(());
            }
        };
        self.supervisor.add(spec).execute().await?;
        Ok(())
    }
}

fn plain(name: String, work: &'static Work) -> TaskSpec {
    let task = TaskFn::arc(move |context| async move {
        run_holding(context, work).await;
        Ok(())
    });
    TaskSpec::once(name, task)
}

fn flaky(name: String, work: &'static Work) -> TaskSpec {
    let job = FlakyJob::new(work);
    let task = TaskFn::arc(move |_context| {
        let attempt = job.clone().attempt();
        async move { attempt.await.map_err(TaskError::fail) }
    });
    TaskSpec::restartable(name, task)
        .with_backoff(BackoffPolicy::constant(Duration::ZERO))
        .with_max_retries(NonZeroU32::new(ATTEMPTS - 1))
}
