//! The harness that the benchmark programs share.

pub mod contender;
pub mod options;
pub mod process;
pub mod queues;
pub mod statistics;
pub mod table;
pub mod work;
