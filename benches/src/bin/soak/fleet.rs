//! The worker processes, and what is done to them.

use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::place::{Kind, Place};
use crate::proxy::Proxy;
use crate::worker::{ROLE_VARIABLE, Role, SHORT_LEASE};

/// A process that takes longer over SIGTERM would be killed by Docker.
const LONGEST_EXIT: Duration = Duration::from_secs(10);
const SIGTERM: i32 = 15;
/// The round trip from each process to a server, in milliseconds.
const DELAYS: [u64; 4] = [0, 2, 2, 20];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill,
    Terminate,
    /// For up to two leases, so that some stops lose the lease and some do not.
    Stop,
    Cut,
    /// The database or broker answers no process, for as long as a stop lasts.
    Stall,
    /// One node of a cluster stops, gracefully or not.
    Node,
}

impl Fault {
    pub const COUNT: usize = Self::Node as usize + 1;

    /// A stall stops all work, so it comes less often than the others.
    pub fn pick(random: &mut fastrand::Rng, place: &Place) -> Self {
        // A file has no connection to cut.
        let kinds = if place.kind == Kind::Sqlite { 3 } else { 4 };
        match random.usize(..12) {
            0 => Self::Stall,
            1 | 2 if place.kind == Kind::Cluster => Self::Node,
            _ => [Self::Kill, Self::Terminate, Self::Stop, Self::Cut][random.usize(..kinds)],
        }
    }
}

pub struct Fleet(Vec<Member>);

struct Member {
    role: Role,
    process: Child,
    proxies: Vec<Proxy>,
    state: State,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Running,
    Stopped { until: Instant },
    Leaving { since: Instant },
}

impl Fleet {
    /// Each process publishes `rate` events a second.
    pub async fn start(
        place: &Place,
        processes: usize,
        rate: f64,
        has_short_lease: bool,
    ) -> Result<Self> {
        let mut members = Vec::new();
        for delay in DELAYS.map(Duration::from_millis).into_iter().cycle().take(processes) {
            let (mut urls, mut proxies) = (place.urls.clone(), Vec::new());
            for url in &mut urls {
                let Some(server) = place.server(url) else { continue };
                let proxy = Proxy::start(server).await;
                proxy.delay(delay);
                url.set_host(Some("127.0.0.1"))?;
                ensure!(url.set_port(Some(proxy.port)).is_ok(), "the URL can have no port");
                proxies.push(proxy);
            }
            // Each process starts on another node.
            urls.rotate_left(members.len() % place.urls.len());
            let mut role = Role {
                kind: place.kind,
                url: Vec::from_iter(urls.into_iter().map(String::from)).join(","),
                folder: place.folder().into(),
                life: 0,
                rate,
                has_short_lease,
            };
            members.push(Member {
                process: spawn(&mut role)?,
                role,
                proxies,
                state: State::Running,
            });
        }
        Ok(Self(members))
    }

    /// Restarts and resumes what is due, and then harms a process. Tells whether one was running.
    pub fn strike(
        &mut self,
        fault: Fault,
        place: &Place,
        random: &mut fastrand::Rng,
    ) -> Result<bool> {
        self.0.iter_mut().try_for_each(Member::tend)?;
        let running = self.0.iter_mut().filter(|member| member.state == State::Running);
        let Some(member) = random.choice(running.collect::<Vec<_>>()) else { return Ok(false) };
        let time = SHORT_LEASE.mul_f64(2.0 * random.f64());
        match fault {
            Fault::Kill => {
                member.process.kill()?;
                member.process.wait()?;
                member.process = spawn(&mut member.role)?;
            }
            Fault::Terminate => member.terminate()?,
            Fault::Stop => {
                member.signal("STOP")?;
                member.state = State::Stopped { until: Instant::now() + time };
            }
            Fault::Node => return Ok(place.restart_node(random)),
            Fault::Cut => member.proxies.iter().for_each(|proxy| {
                proxy.cut();
                proxy.mend();
            }),
            Fault::Stall if member.proxies.is_empty() => place.lock_file(time),
            Fault::Stall => {
                self.0.iter().flat_map(|it| &it.proxies).for_each(|it| it.freeze_for(time))
            }
        }
        Ok(true)
    }

    pub async fn stop(mut self) -> Result<()> {
        for member in
            self.0.iter_mut().filter(|member| !matches!(member.state, State::Leaving { .. }))
        {
            member.signal("CONT")?;
            member.terminate()?;
        }
        for member in &mut self.0 {
            while !member.has_exited()? {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
        Ok(())
    }
}

impl Member {
    fn tend(&mut self) -> Result<()> {
        if self.has_exited()? {
            self.process = spawn(&mut self.role)?;
            self.state = State::Running;
        } else if matches!(self.state, State::Stopped { until } if until <= Instant::now()) {
            self.signal("CONT")?;
            self.state = State::Running;
        }
        Ok(())
    }

    /// Fails if it ended in a way that no fault explains, or takes too long to.
    fn has_exited(&mut self) -> Result<bool> {
        let Some(status) = self.process.try_wait()? else {
            let is_late =
                matches!(self.state, State::Leaving { since } if since.elapsed() > LONGEST_EXIT);
            ensure!(!is_late, "a process did not exit within {LONGEST_EXIT:?} of SIGTERM");
            return Ok(false);
        };
        // A signal may come before the handlers are registered, and a cut during the start.
        let is_expected = match self.state {
            State::Leaving { .. } => status.success() || status.signal() == Some(SIGTERM),
            _ => false,
        };
        ensure!(
            is_expected || status.code() == Some(crate::worker::CANNOT_START),
            "a process ended with {status}"
        );
        Ok(true)
    }

    fn terminate(&mut self) -> Result<()> {
        self.state = State::Leaving { since: Instant::now() };
        self.signal("TERM")
    }

    fn signal(&self, name: &str) -> Result<()> {
        let status = Command::new("sh")
            .args(["-c", &format!("kill -{name} {}", self.process.id())])
            .status()?;
        ensure!(status.success(), "cannot send SIG{name}");
        Ok(())
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn spawn(role: &mut Role) -> Result<Child> {
    static LIVES: AtomicU64 = AtomicU64::new(0);
    role.life = LIVES.fetch_add(1, Ordering::Relaxed);
    let mut command = Command::new(std::env::current_exe()?);
    Ok(command.env(ROLE_VARIABLE, serde_json::to_string(role)?).stdin(Stdio::piped()).spawn()?)
}
