//! The signals that ask a process to stop.

use std::io;
use std::thread;

use tokio::sync::mpsc;

use crate::error::{Error, ErrorKind};

/// Resolves on SIGTERM or Ctrl-C, for programs that use [`Builder::start`](crate::Builder::start).
///
/// It registers its handlers when it is called, so a signal that comes before the first poll is not
/// missed. They stay for the life of the process. On Windows it also listens for Ctrl-Break, the
/// closing of the console and the shutdown of the system.
///
/// # Panics
///
/// Outside a tokio runtime with I/O enabled, or if the system refuses the handlers.
#[track_caller]
pub fn shutdown_signal() -> impl Future<Output = ()> + Send + 'static {
    let mut listener = os::Listener::new().expect("cannot register signal handlers");
    async move { listener.recv().await }
}

/// The signals that arrive while a host runs. After the last of these is dropped, they have their
/// default effect again.
pub(super) struct Signals {
    received: mpsc::Receiver<()>,
    _claim: os::Claim,
}

impl Signals {
    /// Listens on a thread of its own. On the application's runtime, a task that blocks its thread
    /// could keep the signal from being read.
    pub(super) fn listen() -> Result<Self, Error> {
        let listen = || {
            let (sender, received) = mpsc::channel(3);
            let (ready, is_ready) = std::sync::mpsc::sync_channel(1);
            thread::Builder::new().name("sidework-signals".to_owned()).spawn(move || {
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
                let listened = runtime.and_then(|runtime| {
                    runtime.block_on(async {
                        let listener = os::Listener::new()?;
                        let _ = ready.send(Ok(()));
                        forward(listener, &sender).await;
                        Ok(())
                    })
                });
                let _ = ready.send(listened);
            })?;
            is_ready.recv().map_err(io::Error::other)??;
            Ok(Self { received, _claim: os::Claim::new() })
        };
        listen().map_err(|error: io::Error| {
            Error::wrap(ErrorKind::Setup, "cannot listen for signals", error)
        })
    }

    pub(super) async fn next(&mut self) {
        self.received.recv().await;
    }
}

async fn forward(mut listener: os::Listener, sender: &mpsc::Sender<()>) {
    loop {
        tokio::select! {
            () = listener.recv() => drop(sender.try_send(())),
            () = sender.closed() => return,
        }
    }
}

#[cfg(unix)]
mod os {
    use std::io;
    use std::sync::Arc;
    use std::sync::atomic::AtomicBool;

    use parking_lot::Mutex;
    use signal_hook::SigId;
    use signal_hook::consts::{SIGINT, SIGTERM};
    use tokio::signal::unix::{Signal, SignalKind, signal};

    pub(super) struct Listener {
        terminate: Signal,
        interrupt: Signal,
    }

    impl Listener {
        pub(super) fn new() -> io::Result<Self> {
            let listener = Self {
                terminate: signal(SignalKind::terminate())?,
                interrupt: signal(SignalKind::interrupt())?,
            };
            // An earlier run may have put the default effect back.
            DEFAULT_EFFECT.lock().turn_off();
            Ok(listener)
        }

        pub(super) async fn recv(&mut self) {
            tokio::select! {
                _ = self.terminate.recv() => {}
                _ = self.interrupt.recv() => {}
            }
        }
    }

    /// tokio's handlers stay for good, and would swallow every signal. So the default effect is
    /// imitated while no host runs.
    struct DefaultEffect {
        actions: Vec<SigId>,
        claims: usize,
    }

    static DEFAULT_EFFECT: Mutex<DefaultEffect> =
        Mutex::new(DefaultEffect { actions: Vec::new(), claims: 0 });

    impl DefaultEffect {
        /// Registers new actions, rather than enabling old ones by a flag. The handler of the
        /// signal that ended the run may still be under way on another thread, and would see such a
        /// flag.
        fn turn_on(&mut self) {
            for signal in [SIGTERM, SIGINT] {
                let always = Arc::new(AtomicBool::new(true));
                // Only the first handler of a signal can be refused, and tokio's came first.
                self.actions
                    .extend(signal_hook::flag::register_conditional_default(signal, always));
            }
        }

        fn turn_off(&mut self) {
            for action in self.actions.drain(..) {
                signal_hook::low_level::unregister(action);
            }
        }
    }

    pub(super) struct Claim(());

    impl Claim {
        pub(super) fn new() -> Self {
            let mut effect = DEFAULT_EFFECT.lock();
            effect.claims += 1;
            effect.turn_off();
            Self(())
        }
    }

    impl Drop for Claim {
        fn drop(&mut self) {
            let mut effect = DEFAULT_EFFECT.lock();
            effect.claims -= 1;
            if effect.claims == 0 {
                effect.turn_on();
            }
        }
    }
}

#[cfg(windows)]
mod os {
    use std::io;

    use tokio::signal::windows::{self, CtrlBreak, CtrlC, CtrlClose, CtrlShutdown};

    pub(super) struct Listener(CtrlC, CtrlBreak, CtrlClose, CtrlShutdown);

    impl Listener {
        pub(super) fn new() -> io::Result<Self> {
            Ok(Self(
                windows::ctrl_c()?,
                windows::ctrl_break()?,
                windows::ctrl_close()?,
                windows::ctrl_shutdown()?,
            ))
        }

        pub(super) async fn recv(&mut self) {
            tokio::select! {
                _ = self.0.recv() => {}
                _ = self.1.recv() => {}
                _ = self.2.recv() => {}
                _ = self.3.recv() => {}
            }
        }
    }

    /// Windows applies the default effect by itself once nothing listens.
    pub(super) struct Claim;

    impl Claim {
        pub(super) fn new() -> Self {
            Self
        }
    }
}
