//! Running one item of work, whatever its source, and reducing it to an outcome.

mod attempt;
mod clock;
mod error;
mod log;
mod outcome;
mod panic;
mod placement;
mod scope;
mod task;

pub(crate) use attempt::Attempt;
pub(crate) use clock::wall_time;
pub(crate) use error::Value;
pub use error::{JobError, JobOutput, JobResult};
pub(crate) use log::{FAILURE_TARGET, TrackedMessage, must_log};
pub use outcome::Counts;
pub(crate) use outcome::{Counter, Failure, Interrupt, Outcome};
pub(crate) use panic::{catch, discard};
pub use placement::Priority;
pub(crate) use placement::{Due, Placement, placement_methods};
pub(crate) use scope::{HostId, Origin, Scope};
pub(crate) use task::{BoxTask, once, repeatable, started};
